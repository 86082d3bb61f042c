"""Requests' timelines, from a request log or from a router's admin port."""

import asyncio
import contextlib
from pathlib import Path

import msgspec

from tailcut.core.errors import InputError
from tailcut.core.files.text import BadRows, read_records
from tailcut.core.http.client import Origin, TransportError
from tailcut.core.timeline import Timeline, timeline_of


async def _fetched(url: str) -> list[Timeline]:
    with contextlib.closing(Origin(url)) as origin:
        try:
            if (reply := await origin.fetch(b"/requests", timeout_s=20)).status != 200:
                raise TransportError(f"it answered {reply.status}")
            return msgspec.json.Decoder(Timeline).decode_lines(reply.body)
        except (TransportError, ValueError) as error:
            raise InputError(
                f"cannot read {origin.url}/requests; is it a router's admin port? {error}"
            ) from None


def read_timelines(source: str) -> tuple[list[Timeline], BadRows]:
    timelines, bad = [], BadRows(Path(source))
    if "://" in source:
        return asyncio.run(_fetched(source)), bad
    if bad.path.is_file() and not bad.path.stat().st_size:  # the log of a router that has had no request
        return [], bad
    for line, record in read_records(bad.path, ("timestamp",), bad):
        try:
            if "logger" not in record:  # a pod's own log lines are in the same stream
                timelines.append(timeline_of(record))
        except ValueError as error:
            bad.add(line, error)
    if bad and not timelines:
        raise InputError(f"not a request log: {bad}")
    return timelines, bad
