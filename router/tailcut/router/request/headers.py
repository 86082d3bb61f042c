"""The headers that a worker is sent. A client's key, cookies and address are never among them."""

import re

from tailcut.router.admit.access import PRIORITY_HEADER
from tailcut.router.telemetry.record import Record

REVISION_HEADER = "x-tailcut-revision"
_SESSION = r"(x-)?([a-z]+-)*session[-_](id|affinity)"
names_a_session = re.compile(_SESSION).fullmatch
_is_passed_on = re.compile(rf"{_SESSION}|x-correlation-id|anthropic-(version|beta)").fullmatch
_is_printable = re.compile(r"[ -~]{1,1024}").fullmatch


def for_worker(record: Record, priority: int) -> bytes:
    """`priority` is what the key allows. A form's own content-type comes first, as `Origin` needs it."""
    own = {} if record.route.read else {"content-type": record.headers.get("content-type", "")}
    own |= {name: value for name, value in record.headers.items() if _is_passed_on(name)}
    lines = [f"{name}: {value}\r\n" for name, value in own.items() if _is_printable(value)]
    lines.append(f"x-request-id: {record.id}\r\n")
    if priority or PRIORITY_HEADER in record.headers:
        lines.append(f"{PRIORITY_HEADER}: {priority}\r\n")
    return "".join(lines).encode()
