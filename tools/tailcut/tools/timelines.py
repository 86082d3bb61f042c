"""Requests' timelines, from a request log or from a router's admin port."""

import asyncio
import contextlib
from pathlib import Path

import msgspec

from tailcut.core.errors import InputError
from tailcut.core.http.client import Origin, TransportError
from tailcut.core.timeline import Timeline
from tailcut.tools.readers.columns import Hints
from tailcut.tools.readers.report import Report
from tailcut.tools.readers.services import check_one_service, is_wanted, names_of
from tailcut.tools.readers.traffic import Traffic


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


def read_timelines(source: str, service: str | None = None) -> tuple[list[Timeline], Report]:
    path = Path(source)
    if "://" in source:
        timelines = asyncio.run(_fetched(source))
        check_one_service((names_of(each.service) for each in timelines), service)
        return [each for each in timelines if is_wanted(names_of(each.service), service)], Report(path)
    if path.is_file() and not path.stat().st_size:  # the log of a router that has had no request
        return [], Report(path)
    traffic = Traffic(path, Hints(service=service))
    traffic.keep_one_service()
    if (traffic.entries or traffic.report) and not any(entry.logged for entry in traffic.entries):
        cause = f"{traffic.report}" if traffic.report and not traffic.entries else f"{path} has no timings_ms"
        raise InputError(f"not a request log, as --request-log writes it: {cause}")
    entries = (
        traffic.having(traffic.entries, lambda entry: entry.logged, "timings_ms") if traffic.entries else []
    )
    report = traffic.describe(traffic.timed(entries)) if entries else traffic.report
    return [entry.logged for entry in entries if entry.logged], report
