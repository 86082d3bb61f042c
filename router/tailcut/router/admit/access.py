"""Who is calling, and what they may ask. The rules are the same on both APIs."""

import contextlib
import hashlib
import logging
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from tailcut.core.endings import Ending, RequestError
from tailcut.core.errors import InputError
from tailcut.core.files.keys import Key, parse_keys
from tailcut.core.files.text import read_text
from tailcut.core.tiers import FLEX, STANDARD
from tailcut.router.admit.body import Asked

safe_word = re.compile(r"[\w.:/=+@-]{1,128}", re.ASCII).fullmatch
"""Whether a caller's string is fit for a header and a log."""

PRIORITY_HEADER = "x-vllm-priority"
_whole_number = re.compile(r"-?[0-9]{1,9}").fullmatch

_User = tuple[str, str]
"""A tenant, and a tier."""

log = logging.getLogger(__name__)


def _digest(key: str) -> bytes:
    """Keys are compared by digest, so that the time a lookup takes says nothing about them."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _presented(headers: Mapping[str, str]) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "").strip()


def caller_of(headers: Mapping[str, str], tenant: str) -> str:
    """What tells one application's traffic from another's, for the predictor."""
    key = "" if tenant else _presented(headers)
    return _digest(key)[:2].hex() if key else tenant


class Access:
    """The API keys, and what each tenant is using."""

    def __init__(self, path: Path | None = None) -> None:
        self._path, self._text = path, ""
        self._keys: dict[bytes, Key] = {}
        self._running: Counter[_User] = Counter()
        self._next_free: dict[_User, float] = {}
        self._problem = ""
        self.highest_priority = 0
        """Of all the keys."""
        self._load()

    def _load(self) -> None:
        if self._path and ((text := read_text(self._path, max_bytes=16 << 20)) != self._text or not text):
            self._keys = {_digest(key.key): key for key in parse_keys(text, self._path)}
            self._text = text
            self.highest_priority = min((key.highest_priority for key in self._keys.values()), default=0)

    def reload(self) -> None:
        """A file that has gone bad leaves the keys as they were."""
        try:
            self._load()
            self._problem = ""
        except InputError as error:
            if str(error) != self._problem:
                log.error("the API keys are unchanged: %s", error)
            self._problem = str(error)

    @property
    def has_keys(self) -> bool:
        return self._path is not None

    def authenticate(self, headers: Mapping[str, str]) -> Key | None:
        """None when the service has no keys."""
        if not self.has_keys:
            return None
        if key := self._keys.get(_digest(given := _presented(headers))):
            return key
        problem = (
            "the API key is not valid" if given else "an API key is needed, as authorization: Bearer KEY"
        )
        raise RequestError(Ending.UNAUTHENTICATED, problem)

    @staticmethod
    def tenant(key: Key | None, headers: Mapping[str, str]) -> str:
        claimed = headers.get("x-tailcut-tenant", "")
        return key.tenant if key else claimed if safe_word(claimed) else ""

    @staticmethod
    def priority(key: Key | None, request: Asked, headers: Mapping[str, str]) -> int:
        """vLLM's header goes before the body, as it does in vLLM. The key must allow both."""
        given = [] if request.priority is None else [request.priority]
        if in_header := _whole_number(headers.get(PRIORITY_HEADER, "")):
            given.insert(0, int(in_header[0]))
        if not given:
            return max(0, key.highest_priority) if key else 0
        if key and min(given) < key.highest_priority:
            message = f"priority {min(given)} is above this key's highest, which is {key.highest_priority}"
            raise RequestError(Ending.FORBIDDEN, message)
        return given[0]

    @staticmethod
    def may_call(key: Key | None, model: str) -> bool:
        return not (key and key.models) or model in key.models

    @staticmethod
    def tier(key: Key | None, request: Asked) -> str:
        if not (key and key.service_tier):
            return FLEX if request.tier == FLEX else STANDARD
        if request.tier not in (FLEX, "auto"):
            raise RequestError(Ending.FORBIDDEN, "this key is limited to service_tier flex")
        return FLEX

    @contextlib.contextmanager
    def within_limits(self, key: Key | None, request: Asked, now: float) -> Iterator[None]:
        """Counts a request against its tenant's limits for as long as the block runs.

        Each tier is counted apart, so that a tenant's batch does not lock its own users out.
        """
        if key is None:
            yield
            return
        user = key.tenant, self.tier(key, request)
        self._check_limits(key, user, request, now)
        self._running[user] += 1
        try:
            yield
        finally:
            self._running[user] -= 1

    def _check_limits(self, key: Key, user: _User, request: Asked, now: float) -> None:
        if key.max_tokens and not 0 < (request.prompt.max_tokens or 0) <= key.max_tokens:
            raise RequestError(Ending.FORBIDDEN, f"this key needs a max_tokens of at most {key.max_tokens}")
        if key.max_concurrent and self._running[user] >= key.max_concurrent:
            message = f"this key's limit is {key.max_concurrent} requests at once"
            raise RequestError(Ending.RATE_LIMITED, message, retry_after_s=1)
        if key.requests_per_minute:
            free_at = max(now, self._next_free.get(user, now)) + 60 / key.requests_per_minute
            if (early_s := free_at - now - 60) > 1e-6:
                message = f"this key's limit is {key.requests_per_minute} requests a minute"
                raise RequestError(Ending.RATE_LIMITED, message, retry_after_s=math.ceil(early_s))
            self._next_free[user] = free_at
