"""The fields of a multipart form, which is how a sound file comes."""

import re

from tailcut.core.endings import Ending, RequestError

_MOST_PARTS = 200
_LONGEST_FIELD_BYTES = 1000
_name = re.compile(rb'content-disposition:[^\r\n]*?; *name="?([\w\[\]]+)', re.IGNORECASE).search


def _boundary(body: bytes) -> bytes:
    return body.lstrip(b"\r\n")[:100].partition(b"\r\n")[0]


def fields_of(body: bytes) -> dict[str, str]:
    """The short ones. Of two with one name the last counts, as it does in an engine."""
    boundary = _boundary(body)
    if not boundary.startswith(b"--"):
        raise RequestError(Ending.INVALID, "the body must be multipart/form-data")
    if body.count(boundary) > _MOST_PARTS:
        raise RequestError(Ending.INVALID, f"the form's parts are over the limit of {_MOST_PARTS}")
    fields = {}
    for part in body.split(boundary):
        head, _, value = part[: 2 * _LONGEST_FIELD_BYTES].partition(b"\r\n\r\n")
        if (name := _name(head)) and len(value) < _LONGEST_FIELD_BYTES:
            fields[name[1].decode()] = value.removesuffix(b"\r\n").decode(errors="replace")
    return fields


def with_field(body: bytes, name: str, value: str) -> bytes:
    """Adds a last part, which is the one that counts."""
    boundary = _boundary(body)
    head, closing, tail = body.rpartition(boundary + b"--")
    part = f'\r\ncontent-disposition: form-data; name="{name}"\r\n\r\n{value}\r\n'.encode()
    return head + boundary + part + closing + tail
