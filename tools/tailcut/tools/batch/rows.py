"""The rows of a batch input file: a JSON object on each line, with custom_id, method, url and body."""

import functools
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from tailcut.core.files.text import read_lines
from tailcut.core.tiers import FLEX
from tailcut.router.admit.routes import ROUTES
from tailcut.tools.readers.columns import plain_name

MAX_ROW_CHARACTERS = 32 << 20
ID_PREFIX = "batch_req_"
_URLS = [path.decode() for path, route in ROUTES.items() if route.read]

CustomId = str | int


@dataclass(frozen=True)
class Row:
    """A request that can be sent."""

    line: int
    custom_id: CustomId
    url: str
    body: dict[str, Any]

    @property
    def id(self) -> str:
        """The same for the same request, however its file was saved or sorted."""
        content = msgspec.json.encode([self.custom_id, self.url, self.body], order="sorted")
        return ID_PREFIX + hashlib.sha256(content).hexdigest()[:32]

    @functools.cached_property
    def flex_body(self) -> bytes:
        whole = {name: value for name, value in self.body.items() if name not in ("stream", "stream_options")}
        return msgspec.json.encode(whole | {"service_tier": FLEX})


@dataclass(frozen=True)
class BadRow:
    """A line that cannot be sent, and why."""

    line: int
    custom_id: CustomId | None
    code: str
    problem: str


def _row(line: int, record: dict[str, Any]) -> Row | BadRow:
    fields = {plain_name(name): value for name, value in record.items()}
    custom_id, body = fields.get("customid"), fields.get("body")
    if isinstance(custom_id, bool) or not isinstance(custom_id, CustomId) or custom_id == "":
        return BadRow(line, None, "invalid_custom_id", "custom_id is needed, as a string")
    if (method := str(fields.get("method", "POST")).strip()).upper() != "POST":
        return BadRow(line, custom_id, "invalid_method", f"method must be POST, not {method[:40]!r}")
    given = str(fields.get("url"))
    path = "/" + given.strip().lower().strip("/")
    url = path if path in _URLS else f"/v1{path}"  # Azure's batch files leave that out
    if url not in _URLS:
        problem = f"url must be a route such as /v1/chat/completions, not {given[:80]!r}"
        return BadRow(line, custom_id, "invalid_url", problem)
    if not isinstance(body, dict):
        return BadRow(line, custom_id, "invalid_body", "body is needed, as a JSON object")
    return Row(line, custom_id, url, body)


def _parsed(line: int, text: str | None) -> Row | BadRow:
    if text is None:
        return BadRow(line, None, "too_large", f"over the limit of {MAX_ROW_CHARACTERS:,} characters")
    try:
        return _row(line, msgspec.json.decode(text.removesuffix(","), type=dict[str, Any]))
    except UnicodeError:
        return BadRow(line, None, "invalid_json_line", "not UTF-8 text")
    except (msgspec.DecodeError, RecursionError) as error:
        return BadRow(line, None, "invalid_json_line", f"not a JSON object: {error}")


def read_rows(path: Path) -> Iterator[Row | BadRow]:
    for line, text in read_lines(path, MAX_ROW_CHARACTERS):
        if text is None or not text.startswith(("#", "//", "```")):
            yield _parsed(line, text)
