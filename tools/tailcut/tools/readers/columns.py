"""Which column of a file holds what. Names are compared without case, spaces and punctuation."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tailcut.core.errors import InputError

SECONDS_IN = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
SPELLINGS = {
    "time": "timestamp arrival arrival_time arrival_timestamp arrived_at start_time "
    "created created_at started_at request_created_at datetime ts",
    "date": "date day",
    "prompt": "messages conversations conversation prompt instruction question query input text_input",
    "request": "request request_body body",
    "response": "response response_body completion output answer",
    "prompt_tokens": "prompt_tokens input_tokens context_tokens request_tokens input_length input_len "
    "prompt_length prompt_len num_prefill_tokens prompt_size input_toks isl tokens_in "
    "input_sequence_length genai_tokens_input gen_ai.usage.input_tokens",
    "output_tokens": "output_tokens completion_tokens generated_tokens response_tokens output_length "
    "output_len num_decode_tokens token_size output_toks osl tokens_out "
    "output_sequence_length genai_tokens_output gen_ai.usage.output_tokens",
    "reasoning_tokens": "reasoning_tokens thinking_tokens",
    "cache_read_tokens": "cache_read_input_tokens",
    "cache_write_tokens": "cache_creation_input_tokens",
    "max_tokens": "max_tokens",
    "usage": "usage usage_details usage_metadata",
    "requests": "requests num_requests num_model_requests request_count api_requests",
    "finish_reason": "finish_reason",
    "blocks": "hash_ids block_hash_ids",
    "block_tokens": "block_size",
    "status": "status_code http_status response_status response_code response_status_code status level",
    "success": "success is_success succeeded",
    "error": "error error_str error_message",
    "from_cache": "cache_hit cache_status is_cached cached from_cache",
    "model": "model model_name genai_model_name gen_ai.request.model request_model model_group",
    "session": "session_id conversation_id thread_id conv_id chat_id dialog_id session",
    "delay": "delay think_time wait",
    "source": "source",
}
"""The names that a column may have, by its role. Of several texts, the one listed first is read. Several
times or counts must agree."""
MUST_AGREE = ("time", "prompt_tokens", "output_tokens")
_NOTES = ("model", "status", "success", "error", "from_cache")
_LAST = 100
"""The rank of a name that only resembles a known one."""
_VAGUE_TIMES = ("time", "seconds")
"""Columns with these names may just as well hold a latency, so any other name for a time goes first."""
EMPTY: tuple[Any, ...] = (None, "", "-", "{}", "[]", {}, [])
"""What logs hold where they have kept nothing."""
_UNIT = re.compile(
    r"(.+?)(?:in)?(?:(?P<ms>ms|millis|milliseconds)|(?P<us>us|micros)|(?P<ns>ns|nanos)|(?P<s>s|secs?|seconds))"
)


@dataclass(frozen=True)
class Hints:
    """What a user has said about a file, where it does not say so itself."""

    columns: Mapping[str, str] = field(default_factory=dict)
    """The column that the user named for each role."""
    time_unit: str | None = None
    block_tokens: int | None = None
    is_day_first: bool | None = None
    service: str | None = None
    """Whose requests to read, in a log of several models."""
    turns: str | None = None
    """Whether a row of a session has only its `new` tokens, or its `whole` prompt."""


@functools.lru_cache(4096)
def plain_name(name: str) -> str:
    """A name without case, spaces and punctuation: `Output Tokens` becomes `outputtokens`."""
    return re.sub(r"[\W_]", "", name).lower()


_ROLES = {
    plain_name(name): (role, rank)
    for role, names in SPELLINGS.items()
    for rank, name in enumerate(names.split())
} | dict.fromkeys(_VAGUE_TIMES, ("clock", 0))


def unit_of(name: str) -> str | None:
    """The unit that a time's name ends in, as `arrival_time_ns` does."""
    found = _UNIT.fullmatch(plain_name(name))
    return found.lastgroup if found and _ROLES.get(found[1], ("",))[0] in ("time", "clock", "delay") else None


def role_of(name: str) -> tuple[str, int] | None:
    """A column's role, and its name's rank within that role. The role `clock` is a time with a vague name."""
    plain = plain_name(name)
    if plain not in _ROLES and unit_of(name) and (found := _UNIT.fullmatch(plain)):
        plain = found[1]
    if plain not in _ROLES and plain.endswith(("model", "modelname")):
        return "model", _LAST
    if plain not in _ROLES and "." in name and is_a_note(name):
        return _ROLES[plain_name(name.rpartition(".")[2])][0], _LAST
    return _ROLES.get(plain)


def is_a_note(path: str) -> bool:
    """Whether a nested field says which model was called, or that no GPU gave the answer."""
    return _ROLES.get(plain_name(path.rpartition(".")[2]), ("",))[0] in _NOTES


class Columns:
    """Finds the columns of one file, whose records may differ in their keys."""

    def __init__(self, hints: Hints) -> None:
        self._users_own = hints.columns
        self._given: dict[str, str] = {}
        self.paths: list[str] = []
        """The columns that may be nested fields."""
        self._layouts: dict[tuple[str, ...], dict[str, list[str]]] = {}
        self.found: dict[str, None] = {}
        self.used: dict[str, str] = {}
        """The first column that was read for each role."""
        self.shown: list[str] = []
        """The nested fields of the first record, for an error to list."""
        self.assume({})

    def assume(self, columns: Mapping[str, str]) -> None:
        """Takes the columns of a known format, for the roles that the user has not named."""
        named = {**columns, **self._users_own}
        self._given = {plain_name(name): role for role, name in named.items()}
        self.paths = [name for name in named.values() if "." in name]
        self._layouts.clear()

    def knows(self, name: str) -> bool:
        return plain_name(name) in self._given or role_of(name) is not None

    def _layout(self, names: tuple[str, ...]) -> dict[str, list[str]]:
        if names in self._layouts:
            return self._layouts[names]
        layout: dict[str, list[str]] = {}
        for name in sorted(names, key=lambda name: (role_of(name) or ("", 0))[1]):
            given, known = self._given.get(plain_name(name)), role_of(name)
            if role := given or (known and known[0] not in self._users_own and known[0]):
                layout.setdefault(role, []).append(name)
        if len(self._layouts) < 1000:
            self._layouts[names] = layout
            self.found |= dict.fromkeys(filter(None, names))
        return layout

    def named(self, record: Mapping[str, Any], role: str) -> Sequence[str]:
        """All of a record's columns that have this role, the likeliest first."""
        return self._layout(tuple(record)).get(role, ())

    def parallel_arrays(self, record: Mapping[str, Any]) -> list[str]:
        """The columns that have a list where one request would have a single value."""
        layout = self._layout(tuple(record))
        names = [name for role in MUST_AGREE for name in layout.get(role, ()) if type(record[name]) is list]
        for name in layout.get("prompt", ()) if "prompt" in self._users_own else ():
            if type(record[name]) is list and all(isinstance(each, str) for each in record[name]):
                names.append(name)
        return names

    def read(self, record: Mapping[str, Any]) -> dict[str, tuple[str, Any]]:
        """The name and value of each role that the record fills."""
        names, fields = tuple(record), {}
        for role, candidates in self._layout(names).items():
            filled = [(name, record[name]) for name in candidates if record[name] not in EMPTY]
            if role in MUST_AGREE and len({str(value).strip() for _, value in filled}) > 1:
                both = " and ".join(repr(name[:40]) for name, _ in filled[:2])
                raise InputError(
                    f"{both} could each be the {role}, and they differ: give --column {role}=NAME"
                )
            if filled:
                fields[role] = filled[0]
        return fields

    def missing(self, what: str, roles: Sequence[str]) -> str:
        caps = [name for name in self.found if re.fullmatch(r"max[a-z]*tokens", plain_name(name))]
        has_only_caps = caps and "output_tokens" in roles
        caps_hint = (
            f". If answers reach their cap, give --column output_tokens={caps[0]}" if has_only_caps else ""
        )
        accepted = "; ".join(f"{role}: {SPELLINGS[role].replace(' ', ', ')}" for role in roles)
        return (
            f"it has no {what} in any row. Its columns are {self._listed()}. Accepted are {accepted}. "
            f"Name another with --column ROLE=NAME{caps_hint}"
        )

    def check_given(self) -> None:
        found = set(map(plain_name, self.found))
        if absent := [name for name in self._users_own.values() if plain_name(name) not in found]:
            raise InputError(f"--column names {absent[0]!r}, and its columns are {self._listed()}")

    def _listed(self) -> str:
        names = list(dict.fromkeys([*self.shown, *self.found]))
        return ", ".join(repr(name[:60]) for name in names[:60] if name)


def count(value: Any, name: str) -> int:
    """A whole number from JSON or a spreadsheet, where `1,234`, `1 234`, `12.0` and `1E+3` are all one."""
    if type(value) is int and 0 <= value < 10**12:
        return value
    text = str(value).strip()
    if text.isascii() and text.isdecimal() and len(text) <= 12:
        return int(text)
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", text):
        # Skipping such rows would leave only the small requests.
        raise InputError(f"the point in {name[:40]} {text} could group digits or begin a fraction: remove it")
    if re.fullmatch(r"[1-9]\d{0,2}([,'\s]\d{3})+", text):
        text = re.sub(r"\D", "", text)
    elif re.fullmatch(r"\d(\.\d+)?[eE]\+?0?\d", text):
        text = f"{float(text):.2f}"
    if isinstance(value, bool) or not re.fullmatch(r"\+?\d{1,12}([.,]00?)?", text):
        raise ValueError(f"{name} must be a whole number, not {text[:40]!r}")
    return int(re.split(r"[.,]", text)[0])
