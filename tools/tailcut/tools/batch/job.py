"""Sends a batch's rows, many at once, and waits out whatever is not a row's own fault."""

import asyncio
import contextlib
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tailcut.core.errors import InputError
from tailcut.core.http.client import ConnectError, Fetched, Origin, TransportError
from tailcut.tools.batch.results import Error, Response, Result, Results
from tailcut.tools.batch.rows import ID_PREFIX, BadRow, Row

_NO_ROOM = (429, 503, 504)
"""Statuses that say "not now". Flex work waits for spare time however long that takes."""
_TRIES = 3
"""For a row that a server fails or cuts off: it may be the row that does it."""
_UNREACHABLE_FOR_S = 300.0
_FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 15.0
_MOST_BYTES_IN_FLIGHT = 192 << 20
"""With one more row, that is still within what a router keeps for flex work."""
_ERRORS_SHOWN = 5
_STILL_AFTER_S = 30.0


@dataclass
class Tally:
    """Of this run."""

    answered: int = 0
    failed: int = 0
    first_errors: list[Error] = field(default_factory=list)
    held_up_by: str = ""
    """Why rows are being sent again, if none has been answered since."""
    answered_at: float = field(default_factory=time.monotonic)

    @property
    def hold_up(self) -> str:
        """Why nothing moves, or nothing."""
        if not self.held_up_by and time.monotonic() - self.answered_at > _STILL_AFTER_S:
            return "long answers, or no spare time: flex work starts no replica"
        return self.held_up_by


def _json_or_text(reply: Fetched) -> Any:
    try:
        return msgspec.json.decode(reply.body)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return reply.body[:1000].decode(errors="replace")


def _complaint(reply: Fetched) -> str:
    body = _json_or_text(reply)
    error = body.get("error", body) if isinstance(body, dict) else body
    message = error.get("message", error) if isinstance(error, dict) else error
    return f"HTTP {reply.status}: {str(message)[:500]}"


def _failure(row: Row | BadRow, code: str, problem: str, response: Response | None = None) -> Result:
    row_id = row.id if isinstance(row, Row) else f"{ID_PREFIX}line_{row.line}"
    return Result(row_id, row.custom_id, response, Error(code, f"line {row.line}: {problem}", row.line))


def _result(row: Row, request_id: str, reply: Fetched) -> Result:
    response = Response(reply.status, request_id, _json_or_text(reply))
    if reply.status == 200 and isinstance(response.body, dict) and not response.body.get("error"):
        return Result(request_id, row.custom_id, response, None)
    code = "invalid_request" if 400 <= reply.status < 500 else "server_error"
    return _failure(row, code, _complaint(reply), response)


class Job:
    """One run over the rows that are left."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._unreachable_since: float | None = None
        self._bytes_in_flight = 0
        self.tally = Tally()

    async def check_service(self) -> None:
        """A wrong address or key should fail at once, and not each row."""
        try:
            reply = await self._origin.fetch(b"/v1/models", timeout_s=30)
        except TransportError as error:
            raise InputError(f"cannot reach {self._origin.url}: {error}. Give --url") from None
        if reply.status not in (200, *_NO_ROOM):
            raise InputError(f"{self._origin.url}/v1/models answers {_complaint(reply)!r}")

    async def run(self, rows: Iterator[Row | BadRow], results: Results, concurrency: int) -> None:
        """A row is read only when there is room for it, so large rows fill neither memory nor the router."""
        in_flight: dict[asyncio.Task[None], int] = {}
        one_ended = asyncio.Event()

        async def send(row: Row) -> None:
            self._count(await self._send(row), results)

        def ended(task: asyncio.Task[None]) -> None:
            self._bytes_in_flight -= in_flight.pop(task)
            one_ended.set()

        try:
            async with asyncio.TaskGroup() as group:
                for row in rows:
                    if isinstance(row, BadRow):
                        self._count(_failure(row, row.code, row.problem), results)
                    else:
                        task = group.create_task(send(row))
                        in_flight[task] = len(row.flex_body)
                        self._bytes_in_flight += len(row.flex_body)
                        task.add_done_callback(ended)
                    await asyncio.sleep(0)  # or reading would starve the rows in flight
                    while len(in_flight) >= concurrency or self._bytes_in_flight > _MOST_BYTES_IN_FLIGHT:
                        one_ended.clear()
                        await one_ended.wait()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def _count(self, result: Result, results: Results) -> None:
        results.add(result)
        tally = self.tally
        if result.error is None:
            tally.answered += 1
            tally.answered_at = time.monotonic()
            tally.held_up_by = ""
            return
        tally.failed += 1
        if len(tally.first_errors) < _ERRORS_SHOWN:
            tally.first_errors.append(result.error)

    async def _send(self, row: Row) -> Result:
        request_id, body = row.id, row.flex_body
        headers = f"x-request-id: {request_id}\r\n".encode()
        tries, pause_s = 0, _FIRST_PAUSE_S
        while True:
            reply = Fetched()
            try:
                await self._origin.request(row.url.encode(), reply, [body], headers)
            except ConnectError as error:
                self._note_unreachable(str(error))
            except TransportError as error:
                tries += await self._is_up(str(error))
                if tries == _TRIES:
                    return _failure(row, "connection_failed", str(error))
            else:
                if reply.status == 401:
                    raise InputError(f"{self._origin.url} answers {_complaint(reply)!r}")
                if reply.status in _NO_ROOM:
                    self._unreachable_since = None
                    self.tally.held_up_by = _complaint(reply)
                elif reply.status < 500:
                    self._unreachable_since = None
                    return _result(row, request_id, reply)
                elif (tries := tries + await self._is_up(_complaint(reply))) == _TRIES:
                    return _result(row, request_id, reply)
            await asyncio.sleep(random.uniform(0.5, 1) * pause_s)
            pause_s = min(_LONGEST_PAUSE_S, 2 * pause_s)

    async def _is_up(self, error: str) -> bool:
        """A proxy in front of a service that is down fails every row, and that is no row's fault."""
        with contextlib.suppress(TransportError):
            if (await self._origin.fetch(b"/v1/models")).status == 200:
                self._unreachable_since = None
                return True
        self._note_unreachable(error)
        return False

    def _note_unreachable(self, error: str) -> None:
        self.tally.held_up_by = error
        self._unreachable_since = self._unreachable_since or time.monotonic()
        if time.monotonic() - self._unreachable_since > _UNREACHABLE_FOR_S:
            raise InputError(
                f"{self._origin.url} has been unreachable for {_UNREACHABLE_FOR_S:.0f} s ({error}). "
                "The same command resumes"
            )
