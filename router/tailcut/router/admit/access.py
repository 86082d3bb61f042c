"""Who is calling, and what they may ask. The rules are the same on both APIs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tailcut.core.endings import Ending, RequestError
from tailcut.core.files.keys import Key
from tailcut.core.tiers import FLEX, STANDARD
from tailcut.router.admit.body import Asked
from tailcut.router.admit.keyfile import KeyFile, digest_of

safe_word = re.compile(r"[\w.:/=+@-]{1,128}", re.ASCII).fullmatch
"""Whether a caller's string is fit for a header and a log."""

PRIORITY_HEADER = "x-vllm-priority"
_whole_number = re.compile(r"-?[0-9]{1,9}").fullmatch


def _presented(headers: Mapping[str, str]) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "").strip()


def caller_of(headers: Mapping[str, str], tenant: str) -> str:
    """What tells one application's traffic from another's, for the predictor."""
    key = "" if tenant else _presented(headers)
    return digest_of(key)[:2].hex() if key else tenant


def _key_in(files: Sequence[KeyFile], presented: str) -> Key | None:
    """None where there are no files, so that anyone may call."""
    if not files:
        return None
    digest = digest_of(presented)
    if key := next((file.keys[digest] for file in files if digest in file.keys), None):
        return key
    needed = "an API key is needed, as authorization: Bearer KEY"
    raise RequestError(Ending.UNAUTHENTICATED, "the API key is not valid" if presented else needed)


@dataclass(frozen=True, slots=True)
class Caller:
    """One who has passed the router's own keys, if it has any. A service may still ask for its own."""

    key: Key | None
    presented: str = field(repr=False)
    files_by_service: Mapping[str, Sequence[KeyFile]]

    def key_for(self, service: str) -> Key | None:
        """Raises unless the caller may reach the service. None where that needs no key."""
        return self.key or _key_in(self.files_by_service.get(service, ()), self.presented)

    def may_call(self, service: str, model: str) -> bool:
        try:
            key = self.key_for(service)
        except RequestError:
            return False
        return not (key and key.models) or model in key.models


class Access:
    """The API keys."""

    def __init__(self, paths: Sequence[Path] = ()) -> None:
        """A key in any of `paths` opens every service."""
        self._files: dict[Path, KeyFile] = {}
        self._own = list(map(self._file_at, paths))
        self._by_service: dict[str, list[KeyFile]] = {}
        self.highest_priority = 0
        """Of all the router's own keys."""
        self.reload()

    def _file_at(self, path: Path) -> KeyFile:
        if path not in self._files:
            self._files[path] = KeyFile(path)
            self._files[path].reload()
        return self._files[path]

    def guard(self, service: str, paths: Sequence[Path]) -> None:
        """Gives a service the keys that apply to it where the router has none of its own."""
        self._by_service[service] = list(map(self._file_at, paths))

    def reload(self) -> None:
        for file in self._files.values():
            file.reload()
        priorities = (key.highest_priority for file in self._own for key in file.keys.values())
        self.highest_priority = min(priorities, default=0)

    @property
    def problem(self) -> str:
        """What is wrong with the files, if anything."""
        return "; ".join(file.problem for file in self._files.values() if file.problem)

    @property
    def has_keys(self) -> bool:
        """For any of its services."""
        return bool(self._files)

    def keys_for(self, service: str) -> list[Key] | None:
        """Those that open a service. None if it needs none."""
        files = self._own or self._by_service.get(service)
        return [key for file in files for key in file.keys.values()] if files else None

    def authenticate(self, headers: Mapping[str, str]) -> Caller:
        presented = _presented(headers) if self._files else ""
        return Caller(_key_in(self._own, presented), presented, self._by_service)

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
    def tier(key: Key | None, request: Asked) -> str:
        if not (key and key.service_tier):
            return FLEX if request.tier == FLEX else STANDARD
        if request.tier not in (FLEX, "auto"):
            raise RequestError(Ending.FORBIDDEN, "this key is limited to service_tier flex")
        return FLEX
