"""A prompt as numbers. The cost is bounded, because only the edges of the text are read.

A model folder stores weights by term hash, so what `terms` returns is part of the folder's format. Measures
are stored by name, so new ones can be added.
"""

import math
import re
import zlib

import numpy as np
from numpy.typing import NDArray

from tailcut.core.prompt import Prompt

TERM_BITS = 17
_SHIFT = np.uint32(32 - TERM_BITS)
_MIX, _PAIR = np.uint32(0x9E3779B1), np.uint32(0x01000193)

# Letters and bytes of other scripts make words, all digits are alike, and ASCII punctuation separates.
_WORDS = bytes(
    48 if chr(b).isdigit() and b < 128 else b if b > 127 or chr(b).isalpha() else 32 for b in range(256)
)
_CLASSES = {
    "newlines": b"\n",
    "questions": b"?",
    "periods": b".",
    "commas": b",",
    "colons": b":",
    "quotes": b"\"'",
    "backticks": b"`",
    "brackets": b"()[]{}",
    "operators": b"=+*/\\<>$_^",
    "bullets": b"-#",
    "spaces": b" ",
    "digits": b"0123456789",
    "capitals": bytes(range(65, 91)),
    "other_scripts": bytes(range(128, 256)),
}
_CLASS_OF = bytes(
    next((i for i, c in enumerate(_CLASSES.values()) if b in c), len(_CLASSES)) for b in range(256)
)

_UNIT_TOKENS = {
    unit + plural: tokens
    for unit, tokens in {
        b"word": 1.4,
        b"token": 1,
        b"character": 0.25,
        b"letter": 0.5,
        b"sentence": 24,
        b"line": 12,
        b"bullet": 25,
        b"paragraph": 110,
        b"page": 600,
    }.items()
    for plural in (b"", b"s")
}
_UNITS = frozenset(_UNIT_TOKENS)
_NUMBER_WORDS = {
    word: number
    for number, word in enumerate(b"single one two three four five six seven eight nine ten".split())
} | {b"single": 1, b"few": 3}
_AMOUNT = re.compile(rb"(\d[\d,]{0,6}|[a-z]+)[ +-]{1,2}\Z")

MEASURES = (
    "chat",
    "prompt_tokens",
    "messages",
    "last_chars",
    "system_chars",
    "mean_answer_chars",
    "last_answer_chars",
    "asked_tokens",
    "words",
    "first_line_chars",
    "last_line_chars",
    "first_byte",
    "last_byte",
    *_CLASSES,
)


def _asked_tokens(text: bytes, words: list[bytes]) -> float:
    """A length that the prompt asks for, as in "500 words" or "one sentence"."""
    asked = 0.0
    for unit in _UNITS.intersection(words):
        at = text.rfind(unit)
        if match := _AMOUNT.search(text, max(0, at - 12), at):
            digits = match[1].replace(b",", b"")
            number = int(digits) if digits.isdigit() else _NUMBER_WORDS.get(digits, 0)
            asked = max(asked, number * _UNIT_TOKENS[unit])
    return asked or math.nan


def extract(prompt: Prompt) -> tuple[NDArray[np.uint32], list[float]]:
    """Hashed terms (words, word pairs, and the opening and closing words apart), and MEASURES."""
    raw = (prompt.head + prompt.tail).encode(errors="replace")
    text = raw.lower()
    words = text.translate(_WORDS).split()
    marked = [b"^" + word for word in words[:6]] + [b"$" + word for word in words[-6:]]
    marked += (b"<" + text[:12], b">" + text[-12:], b"s" + prompt.system_head.encode(errors="replace"))
    system = prompt.system_head.encode(errors="replace").lower().translate(_WORDS).split()
    hashes = np.fromiter(map(zlib.crc32, words + system + marked), np.uint32)
    terms = np.concatenate((hashes, hashes[:-1] * _PAIR + hashes[1:])) * _MIX >> _SHIFT
    classes = np.bincount(np.frombuffer(raw.translate(_CLASS_OF), np.uint8), minlength=len(_CLASSES) + 1)
    answers = prompt.earlier_answers
    return terms, [
        prompt.chat,
        prompt.tokens,
        prompt.messages,
        prompt.last_chars,
        prompt.system_chars,
        prompt.earlier_answer_chars / answers if answers else math.nan,
        prompt.last_answer_chars if answers else math.nan,
        _asked_tokens(text, words),
        len(words),
        raw.find(b"\n"),
        len(raw) - raw.rfind(b"\n"),
        raw[0] if raw else 0,
        raw[-1] if raw else 0,
        *classes.tolist()[:-1],
    ]
