"""Finds engines that hang while their health route still answers.

A worker that has requests shows progress by sending bytes, by moving its token counters, or by answering a
one-token request. One that shows none for the stall timeout is ejected, and its requests go elsewhere. A
keep-alive comment is not progress. A worker that is loading an adapter is excused.

One call that stays silent on a live worker may be lost, or may be a tool call that the engine holds back. It
is left alone while the engine's counters move, unless the engine says that it has fewer requests than it was
sent.

The watchdog also keeps the deadlines of second legs (`kvlease.py`), and gives up those that pass.
"""

import asyncio
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from tailcut.router.fleet.kvlease import KvLease
from tailcut.router.fleet.workers import Trouble, Worker, Workers
from tailcut.router.relay.reply import Relay
from tailcut.router.schedule.costs.fits import Costs
from tailcut.router.schedule.ticket import Ticket

_LOST_AFTER_STALLS = 6
"""Generous: an engine may set a request aside for lack of KV, or gather a whole tool call before it
speaks."""
_LONGEST_SILENT_TOKENS = 32_768
"""For a call without max_tokens. Other routers' requests can hide a lost one from the engine's count."""
_LATELY_S = 3.0
_ON_ITS_WAY_S = 2.0


@dataclass(slots=True, eq=False)
class Watch:
    """One call to a worker, and how to give it up."""

    relay: Relay
    ticket: Ticket
    give_up: Callable[[], None]
    sent_at: float
    kv_lease: KvLease | None = None
    """Only the second leg of a hand-off has one."""

    def silent_s(self, now: float) -> float:
        return now - (self.relay.gaps.last_read_at or self.sent_at)


@dataclass
class _Busy:
    progress_at: float
    calls: set[Watch] = field(default_factory=set)
    probe: asyncio.Task[Trouble | None] | None = None
    probed_at: float = -math.inf
    excused_at: float = -math.inf
    short_since: float | None = None
    """Since when the engine has said that it has fewer requests than it should."""


def _review_kv_leases(calls: set[Watch], worker: Worker | None, now: float) -> None:
    """Gives up the second legs that might go on from freed blocks.

    The engine says only how many requests wait for a transfer. They are taken to be the latest legs.
    """
    unanswered = sorted((call for call in calls if not call.relay.is_flowing), key=lambda call: -call.sent_at)
    legs = [(call, call.kv_lease) for call in unanswered if call.kv_lease]
    for later_legs, (call, kv_lease) in enumerate(legs):
        if worker and worker.metrics.holds is not None and worker.measured_at > call.sent_at + _ON_ITS_WAY_S:
            kv_lease.awaits_no_transfer |= worker.metrics.deferred <= later_legs
            kv_lease.note_work(worker.worked_after, now)
        if kv_lease.may_be_over(now):
            call.give_up()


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
        self._watched[url].calls.remove(call)

    def answered(self, url: str) -> None:
        """Call it before `forget`."""
        self._watched[url].progress_at = time.monotonic()

    def is_working(self, url: str) -> bool:
        """Whether it has just moved its counters or a stream, or has had a request for a while."""
        now, worker = time.monotonic(), self._workers.known.get(url)
        if worker and worker.progress_at is not None:
            return now - worker.progress_at < _LATELY_S
        calls = self._watched[url].calls if url in self._watched else ()
        return any(call.relay.is_flowing or now - call.sent_at > _ON_ITS_WAY_S / 4 for call in calls)

    def _patience_s(self, calls: set[Watch], has_counters: bool) -> float:
        """A long prefill is silent. So is an unstreamed answer, where there are no counters to watch."""
        if any(call.relay.is_flowing for call in calls):
            return self._stall_s
        unseen = [] if has_counters else [call.ticket for call in calls if not call.relay.stream]
        tokens = min((ticket.max_tokens or 4 * ticket.p90 for ticket in unseen), default=0)
        prefill = max(call.ticket.prompt_tokens for call in calls)
        return self._stall_s + Costs.slowest_s(prefill, tokens)

    def check(self, now: float, loading_at: Collection[str]) -> None:
        for url, watched in list(self._watched.items()):
            if watched.probe and watched.probe.done():
                watched.progress_at = watched.progress_at if watched.probe.result() else now
                watched.probe = None
            # A call whose client is not reading is silent through no fault of the worker.
            calls = {c for c in watched.calls if not c.relay.is_paused}
            if not calls:
                watched.progress_at = now
                if not watched.calls and not watched.probe:
                    del self._watched[url]
                continue
            worker = self._workers.known.get(url)
            counted_at = worker.progress_at if worker else None
            heard = (call.relay.gaps.last_read_at or 0 for call in calls)
            watched.progress_at = max(watched.progress_at, counted_at or 0, *heard)
            silent_s = now - watched.progress_at
            is_asleep = worker and worker.metrics.is_asleep
            watched.excused_at = now if url in loading_at else watched.excused_at
            is_excused = now - watched.excused_at < self._stall_s
            if is_asleep or (not is_excused and silent_s > self._patience_s(calls, counted_at is not None)):
                self._workers.eject(url, f"it has made no progress for {silent_s:.0f} s")
                watched.progress_at = now
                for call in calls:
                    call.give_up()
                continue
            _review_kv_leases(calls, worker, now)
            if is_excused:
                continue
            if lost := self._lost(watched, calls, worker, now):
                lost.give_up()
            if silent_s > self._stall_s / 2 and not watched.probe:
                watched.probed_at = now
                watched.probe = asyncio.create_task(self._workers.trouble_at(url, self._stall_s))

    def _lost(self, watched: _Busy, calls: set[Watch], worker: Worker | None, now: float) -> Watch | None:
        """The call, if any, that a live worker is not working on."""
        usual_s = _LOST_AFTER_STALLS * self._stall_s
        silent = [call for call in calls if call.silent_s(now) > usual_s]
        if not silent:
            watched.short_since = None
            return None
        # The router's own probes move the counters too.
        moves = bool(worker and now - (worker.progress_at or 0) < self._stall_s + _LATELY_S)
        moves = moves and now - watched.probed_at > usual_s / 2
        holds = worker.metrics.holds if worker else None
        is_counted = holds is not None
        # Any other may not have reached the engine yet, as while its image is fetched.
        surely_there = {*silent, *(call for call in calls if call.relay.is_flowing)}
        is_short = holds is not None and holds < len(surely_there)
        watched.short_since = (watched.short_since or now) if is_short else None
        if worker and watched.short_since and worker.measured_at > watched.short_since + _ON_ITS_WAY_S:
            watched.short_since = None
            # A stream with no first token has least excuse, and the newest has least to lose.
            return min(silent, key=lambda call: (not call.relay.stream, call.relay.is_flowing, -call.sent_at))
        for call in silent:
            ticket, relay = call.ticket, call.relay
            prompt_tokens, tokens = 0 if relay.is_flowing else ticket.prompt_tokens, 0
            if not relay.stream or (moves and (is_counted or relay.is_flowing or len(silent) == len(calls))):
                tokens = ticket.max_tokens or _LONGEST_SILENT_TOKENS
            if call.silent_s(now) > usual_s + Costs.slowest_s(prompt_tokens, tokens):
                return call
        return None

    def close(self) -> None:
        for watched in self._watched.values():
            if watched.probe:
                watched.probe.cancel()
