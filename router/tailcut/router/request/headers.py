"""The headers that a worker is sent. A client's key, cookies and address are never among them."""

import hashlib
import re
from collections.abc import Mapping

from tailcut.router.admit.access import PRIORITY_HEADER
from tailcut.router.telemetry.record import Record

REVISION_HEADER = "x-tailcut-revision"
_SESSION = r"(x-)?([a-z]+-)*session[-_](id|affinity)"
names_a_session = re.compile(_SESSION).fullmatch
_is_passed_on = re.compile(rf"{_SESSION}|x-correlation-id|anthropic-(version|beta)").fullmatch
_is_printable = re.compile(r"[ -~]{1,1024}").fullmatch


def session_of(headers: Mapping[str, str], tenant: str) -> int:
    """A number for the client's name for its session, or 0. No tenant can name another's."""
    names = [
        value
        for name, value in headers.items()
        if value and "session" in name and names_a_session(name) and "parent" not in name
    ]
    if not names:
        return 0
    digest = hashlib.blake2b(f"{tenant}\n{names[0]}".encode(errors="replace"), digest_size=7).digest()
    return -1 - int.from_bytes(digest)  # below zero, so that it is no key of a prefix


def ends_its_session(headers: Mapping[str, str]) -> bool:
    return headers.get("x-dynamo-session-final", "").lower() in ("1", "true")


def for_worker(record: Record, priority: int) -> bytes:
    """`priority` is what the key allows. A form's own content-type comes first, as `Origin` needs it."""
    own = {} if record.route.read else {"content-type": record.headers.get("content-type", "")}
    own |= {name: value for name, value in record.headers.items() if _is_passed_on(name)}
    lines = [f"{name}: {value}\r\n" for name, value in own.items() if _is_printable(value)]
    lines.append(f"x-request-id: {record.id}\r\n")
    if priority or PRIORITY_HEADER in record.headers:
        lines.append(f"{PRIORITY_HEADER}: {priority}\r\n")
    return "".join(lines).encode()
