"""Finds engines that hang while their health route still answers.

A worker that has requests shows progress by sending bytes, by moving its token counters, or by answering a
one-token canary. One that shows none for the stall timeout is ejected, and its requests go elsewhere.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tailcut.router.relay import Relay
from tailcut.router.ticket import Ticket
from tailcut.router.workers import Workers

_SLOWEST_PREFILL_S = 0.002
_SLOWEST_TOKEN_S = 0.25
_LOST_AFTER_STALLS = 6
"""Generous: an engine may set a request aside for lack of KV, or gather a whole tool call before it
speaks."""


@dataclass(slots=True, eq=False)
class Call:
    relay: Relay
    ticket: Ticket
    give_up: Callable[[], None]


@dataclass
class _Watched:
    progress_at: float
    calls: set[Call] = field(default_factory=set)
    canary: asyncio.Task[bool] | None = None


class Watchdog:
    def __init__(self, workers: Workers, stall_s: float, eject: Callable[[str, str], None]) -> None:
        self._workers, self._stall_s, self._eject = workers, stall_s, eject
        self._watched: dict[str, _Watched] = {}

    def in_flight(self, url: str) -> int:
        """Slots that this router's own requests hold."""
        return sum(call.ticket.width for call in self._watched[url].calls) if url in self._watched else 0

    def watch(self, url: str, call: Call) -> None:
        if url not in self._watched:
            self._watched[url] = _Watched(time.monotonic())
        self._watched[url].calls.add(call)

    def forget(self, url: str, call: Call) -> None:
        watched = self._watched[url]
        watched.calls.remove(call)
        if call.relay.done:
            watched.progress_at = time.monotonic()

    def _patience_s(self, calls: set[Call], has_counters: bool) -> float:
        """A long prefill is silent. So is an unstreamed answer, where there are no counters to watch."""
        if any(call.relay.is_flowing for call in calls):
            return self._stall_s
        unseen = [] if has_counters else [call.ticket for call in calls if not call.relay.stream]
        tokens = min((ticket.max_tokens or 4 * ticket.p90 for ticket in unseen), default=0)
        prefill = max(call.ticket.prompt_tokens for call in calls)
        return self._stall_s + _SLOWEST_PREFILL_S * prefill + _SLOWEST_TOKEN_S * tokens

    def check(self, now: float) -> None:
        for url, watched in list(self._watched.items()):
            if watched.canary and watched.canary.done():
                watched.progress_at = now if watched.canary.result() else watched.progress_at
                watched.canary = None
            # A call whose client is not reading is silent through no fault of the worker.
            calls = {c for c in watched.calls if not c.relay.transport or c.relay.transport.is_reading()}
            if not calls:
                watched.progress_at = now
                if not watched.calls and not watched.canary:
                    del self._watched[url]
                continue
            counted_at = self._workers.counters_moved_at(url)
            heard = (call.relay.reads[-1] for call in calls if call.relay.reads)
            watched.progress_at = max(watched.progress_at, counted_at or 0, *heard)
            silent_s = now - watched.progress_at
            if silent_s > self._patience_s(calls, counted_at is not None):
                self._eject(url, f"it has made no progress for {silent_s:.0f} s")
                watched.progress_at = now
                for call in calls:
                    call.give_up()
                continue
            for call in calls:  # one lost stream, on a worker that is otherwise alive
                if call.relay.reads and now - call.relay.reads[-1] > _LOST_AFTER_STALLS * self._stall_s:
                    call.give_up()
            if silent_s > self._stall_s / 2 and not watched.canary:
                watched.canary = asyncio.create_task(self._workers.generates(url, self._stall_s))

    def close(self) -> None:
        for watched in self._watched.values():
            if watched.canary:
                watched.canary.cancel()
