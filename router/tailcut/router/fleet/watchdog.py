"""Finds engines that hang while their health route still answers.

A worker that has requests shows progress by sending bytes, by moving its token counters, or by answering a
one-token request. One that shows none for the stall timeout is ejected, and its requests go elsewhere.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tailcut.router.fleet.workers import Workers
from tailcut.router.relay.reply import Relay
from tailcut.router.schedule.costs import Costs
from tailcut.router.schedule.ticket import Ticket

_LOST_AFTER_STALLS = 6
"""Generous: an engine may set a request aside for lack of KV, or gather a whole tool call before it
speaks."""


@dataclass(slots=True, eq=False)
class Watch:
    """One call to a worker, and how to give it up."""

    relay: Relay
    ticket: Ticket
    give_up: Callable[[], None]


@dataclass
class _Busy:
    progress_at: float
    calls: set[Watch] = field(default_factory=set)
    probe: asyncio.Task[bool] | None = None


class Watchdog:
    """Watches this router's own calls."""

    def __init__(self, workers: Workers, stall_s: float) -> None:
        self._workers = workers
        self._stall_s = stall_s
        self._watched: dict[str, _Busy] = {}

    def in_flight(self, url: str) -> int:
        """Slots that this router's own requests hold. Flex work holds none that a scale-down should mind."""
        calls = self._watched[url].calls if url in self._watched else ()
        return sum(call.ticket.choices for call in calls if not call.ticket.flex)

    def watch(self, url: str, call: Watch) -> None:
        if url not in self._watched:
            self._watched[url] = _Busy(time.monotonic())
        self._watched[url].calls.add(call)

    def forget(self, url: str, call: Watch) -> None:
        watched = self._watched[url]
        watched.calls.remove(call)
        if call.relay.done:
            watched.progress_at = time.monotonic()

    def _patience_s(self, calls: set[Watch], has_counters: bool) -> float:
        """A long prefill is silent. So is an unstreamed answer, where there are no counters to watch."""
        if any(call.relay.is_flowing for call in calls):
            return self._stall_s
        unseen = [] if has_counters else [call.ticket for call in calls if not call.relay.stream]
        tokens = min((ticket.max_tokens or 4 * ticket.p90 for ticket in unseen), default=0)
        prefill = max(call.ticket.prompt_tokens for call in calls)
        return self._stall_s + Costs.slowest_s(prefill, tokens)

    def check(self, now: float) -> None:
        for url, watched in list(self._watched.items()):
            if watched.probe and watched.probe.done():
                watched.progress_at = now if watched.probe.result() else watched.progress_at
                watched.probe = None
            # A call whose client is not reading is silent through no fault of the worker.
            calls = {c for c in watched.calls if not c.relay.is_paused}
            if not calls:
                watched.progress_at = now
                if not watched.calls and not watched.probe:
                    del self._watched[url]
                continue
            counted_at = self._workers.progress_at(url)
            heard = (call.relay.gaps.last_read_at or 0 for call in calls)
            watched.progress_at = max(watched.progress_at, counted_at or 0, *heard)
            silent_s = now - watched.progress_at
            if silent_s > self._patience_s(calls, counted_at is not None):
                self._workers.eject(url, f"it has made no progress for {silent_s:.0f} s")
                watched.progress_at = now
                for call in calls:
                    call.give_up()
                continue
            for call in calls:  # one lost stream, on a worker that is otherwise alive
                if now - (call.relay.gaps.last_read_at or now) > _LOST_AFTER_STALLS * self._stall_s:
                    call.give_up()
            if silent_s > self._stall_s / 2 and not watched.probe:
                watched.probe = asyncio.create_task(self._workers.gives_a_token(url, self._stall_s))

    def close(self) -> None:
        for watched in self._watched.values():
            if watched.probe:
                watched.probe.cancel()
