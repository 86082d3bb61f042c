"""A prompt as numbers. The cost is bounded, because only the edges of the text are read.

A model folder stores weights by term hash, so what `terms` returns is part of the folder's format. Measures
are stored by name, so new ones can be added.
"""

import itertools
import math
import re
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tailcut.core.prompt import Prompt
from tailcut.core.timeline import Features

TERM_BITS = 17
MAX_TERMS = 8192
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
_IN_IDEOGRAPHS = re.compile(r"(\d{1,6}) ?[个個]?(?:字|文字|자)")
_DEMANDS = re.compile(
    rb"\b(in|(?<!maximum )(?<!limit )of|about|around|approximately|roughly|exactly|least|an?|write) \Z"
)
_MOST_OBEYED = 1500
"""Tokens. Asked for more, models stop short."""
_AMOUNT = re.compile(rb"(\d[\d,]{0,6}|[a-z]+)[ +-]{1,2}\Z")

MEASURES = (
    "chat",
    "chars",
    "messages",
    "last_chars",
    "system_chars",
    "mean_answer_chars",
    "last_answer_chars",
    "most_answer_chars",
    "least_answer_chars",
    "first_answer_chars",
    "previous_chars",
    "answer_in_proportion",
    "media",
    "tools",
    "variety",
    "asked_tokens",
    "demanded_tokens",
    "words",
    "first_line_chars",
    "last_line_chars",
    "first_byte",
    "last_byte",
    *_CLASSES,
)


DEMANDED = MEASURES.index("demanded_tokens")


class Extracted(NamedTuple):
    """What the models read of a prompt."""

    terms: NDArray[np.uint32]
    """Sorted, each once, so that the order of words is lost."""
    measures: NDArray[np.float32]


def _asked_tokens(text: bytes, words: list[bytes]) -> tuple[float, float]:
    """A length that the prompt names, as in "500 words"; and one that it demands, unlike "under 500
    words"."""
    asked = demanded = 0.0
    for unit in _UNITS.intersection(words):
        at = text.rfind(unit)
        if match := _AMOUNT.search(text, max(0, at - 12), at):
            digits = match[1].replace(b",", b"")
            tokens = (int(digits) if digits.isdigit() else _NUMBER_WORDS.get(digits, 0)) * _UNIT_TOKENS[unit]
            asked = max(asked, tokens)
            if tokens >= 50 and _DEMANDS.search(text, max(0, match.start() - 16), match.start()):
                demanded = max(demanded, min(tokens, _MOST_OBEYED))
    return asked or math.nan, demanded or math.nan


def _pairs(raw: str) -> list[bytes]:
    """Scripts without spaces have no words to split, so pairs of characters stand in."""
    wide = [char for char in raw[:48] + raw[48:][-48:] if char >= "\u0e00"]
    return [(a + b).encode(errors="replace") for a, b in itertools.pairwise(wide)]


def extract(prompt: Prompt) -> Extracted:
    """Hashed terms (words, word pairs, the opening and closing words apart, and tags), and MEASURES."""
    edges = prompt.head + prompt.tail
    raw = edges.encode(errors="replace")
    text = raw.lower()
    words = text.translate(_WORDS).split()
    asked, demanded = _asked_tokens(text, words)
    marked = [b"^" + word for word in words[:6]] + [b"$" + word for word in words[-6:]]
    marked += (b"<" + text[:12], b">" + text[-12:], *(tag.encode(errors="replace") for tag in prompt.tags))
    if not edges.isascii():
        marked += _pairs(edges)
        asked = float(found[1]) if (found := _IN_IDEOGRAPHS.search(edges)) else asked
    system = prompt.system_head.encode(errors="replace").lower().translate(_WORDS).split()
    hashes = np.fromiter(map(zlib.crc32, words + system + marked), np.uint32)
    every = np.concatenate((hashes, hashes[:-1] * _PAIR + hashes[1:])) * _MIX >> _SHIFT
    every.sort()
    is_new = np.empty(len(every), bool)
    is_new[0] = True
    np.not_equal(every[1:], every[:-1], out=is_new[1:])
    terms = every[is_new]
    classes = np.bincount(np.frombuffer(raw.translate(_CLASS_OF), np.uint8), minlength=len(_CLASSES) + 1)
    answers: Sequence[float] = prompt.answer_chars or [math.nan]
    measures = [
        prompt.chat,
        prompt.chars,
        prompt.messages,
        prompt.last_chars,
        prompt.system_chars,
        sum(answers) / len(answers),
        answers[-1],
        max(answers),
        min(answers),
        answers[0],
        prompt.previous_chars or math.nan,
        answers[-1] * prompt.last_chars / (prompt.previous_chars or math.nan),
        prompt.media,
        prompt.tools,
        len(terms) / len(every),
        asked,
        demanded,
        len(words),
        raw.find(b"\n"),
        len(raw) - raw.rfind(b"\n"),
        raw[0] if raw else 0,
        raw[-1] if raw else 0,
        *classes.tolist()[:-1],
    ]
    return Extracted(terms, np.array(measures, np.float32))


def stored(features: Extracted) -> Features:
    named = zip(MEASURES, features.measures.tolist(), strict=True)
    return Features(features.terms.astype("<u4").tobytes(), {k: round(v, 4) for k, v in named if v == v})


def restored(features: Features) -> Extracted:
    """Raises ValueError. A measure that is newer than the stored features is missing, which trees allow."""
    terms = np.frombuffer(features.terms, "<u4")
    if not 0 < len(terms) <= MAX_TERMS or terms.max() >> TERM_BITS:
        raise ValueError("its features are damaged")
    return Extracted(
        terms, np.array([features.measures.get(name, math.nan) for name in MEASURES], np.float32)
    )
