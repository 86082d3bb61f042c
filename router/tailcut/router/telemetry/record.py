"""The facts of one request as they become known, and the timeline that they add up to."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tailcut.core.endings import Ending
from tailcut.core.goal import Goal
from tailcut.core.prompt import Prompt
from tailcut.core.target import DISCOVERED, Target
from tailcut.core.tiers import STANDARD
from tailcut.core.timeline import Timeline
from tailcut.router.admit.access import safe_word
from tailcut.router.admit.routes import CHAT, Route
from tailcut.router.predict.learner import Prediction
from tailcut.router.relay.promptusage import PromptUsage
from tailcut.router.relay.reply import Relay
from tailcut.router.relay.summary import EngineTimes, Summary


class _FirstLeg(NamedTuple):
    worker: str
    pool: str
    summary: Summary
    ended_at: float


def _seconds(times: EngineTimes | None) -> list[float | None]:
    """Its queue, its prefill and its decode."""
    times = times or EngineTimes()
    stages = times.queue_time_ms, times.time_to_first_token_ms, times.generation_time_ms
    return [None if ms is None else max(0.0, ms / 1000) for ms in stages]


@dataclass(slots=True)
class Record:
    """Filled in along the request's path."""

    api: str
    headers: Mapping[str, str]
    """HTTP headers or gRPC metadata."""
    client: str
    received_at: float
    route: Route = CHAT
    id: str = ""
    tenant: str = ""
    is_keyed: bool = False
    """Whether its tenant comes from an API key."""
    tier: str = STANDARD
    goal: Goal | None = None
    """Its objective, where that is not the service's."""
    allowance: Sequence[tuple[str, str]] = ()
    """The headers that say how much of its key's limits is left."""
    service: str = ""
    model: str = ""
    """The name that was called. Empty unless it is served."""
    revision: str = ""
    named: Target = DISCOVERED
    """What that name means in that revision."""
    ending: Ending = Ending.INTERNAL
    prediction: Prediction | None = None
    prompt: Prompt | None = None
    prompt_tokens: int | None = None
    """As estimated."""
    repeated_share: float = 0.0
    repeats: str | None = None
    choices: int = 1
    home: str = ""
    pool: str = ""
    worker: str = ""
    worker_age_s: float | None = None
    prefill_rank: int | None = None
    attempts: int = 0
    hand_off: str | None = None
    _first_leg: _FirstLeg | None = None
    prompt_usage: PromptUsage | None = None
    """A first leg's. It stands for every later call, even if the hand-off fails."""
    summary: Summary = field(default_factory=Summary)
    reply_headers: bytes = b""
    """Lines for an unstreamed answer, from the worker's."""
    is_whole: bool = False
    """Whether a worker gave all of the answer."""
    receive_s: float = 0.0
    predict_s: float = 0.0
    queue_s: float = 0.0
    send_s: float = 0.0
    """Time in which the client was not reading."""
    stalls_s: float | None = None
    reads: int = 0
    """The number of pieces in which the latest worker's stream came."""
    pieces: int = 0
    """How many events, of any worker, have brought a part of its answer."""
    call_s: float = 0.0
    """How long its latest attempt spent with a worker."""
    sent_at: float | None = None
    """To the worker that gave the first token."""
    first_token_at: float | None = None
    requeued_s: float = 0.0
    """The part of `queue_s` that came after the first token."""
    ended_at: float | None = None

    def __post_init__(self) -> None:
        given = self.headers.get("x-request-id", "")
        self.id = given if safe_word(given) else os.urandom(12).hex()

    @property
    def keyed_tenant(self) -> str:
        """Empty where the caller named its tenant itself, as it may if there are no keys."""
        return self.tenant if self.is_keyed else ""

    @property
    def is_rank_unknown(self) -> bool:
        """Whether its engine may have run it on another rank than the scheduler chose."""
        return self.prefill_rank is not None and not self.route.takes_a_rank

    def waited(self, seconds: float) -> None:
        self.queue_s += seconds
        if self.first_token_at:
            self.requeued_s += seconds

    def sent(self, worker: str, pool: str, worker_age_s: float | None, now: float) -> None:
        self.worker = worker
        self.pool = pool
        self.attempts += 1
        if not self.first_token_at:
            self.sent_at = now
            self.worker_age_s = worker_age_s
            self._first_leg = None

    def first_leg_ended(self, summary: Summary, usage: PromptUsage) -> None:
        self.prompt_usage = usage
        self._first_leg = _FirstLeg(self.worker, self.pool, summary, time.monotonic())

    def take_reply(self, relay: Relay) -> None:
        self.is_whole = relay.done
        self.reply_headers = relay.header_lines
        if (summary := relay.summary()).output_tokens is not None or relay.done:
            self.summary = summary
            if self.prompt_usage:
                summary.cached_tokens = self.prompt_usage.cached_tokens
        if relay.stream and self.first_token_at:
            self.pieces += relay.stream.pieces
        if relay.is_flowing:
            self.reads = relay.gaps.reads
            self.stalls_s = (self.stalls_s or 0) + relay.gaps.stalls_s()

    def _worker_stages(self, ended_at: float) -> dict[str, float | None]:
        is_continuation = self.first_token_at and self.attempts > 1 and self.requeued_s
        queue, prefill, decode = _seconds(None if is_continuation else self.summary.engine)
        if self.first_token_at:
            decode = max(0.0, ended_at - self.first_token_at - self.send_s - self.requeued_s)
        prefilled_at = None if decode is None else self.first_token_at or ended_at - decode
        transfer = network = None
        if self._first_leg:
            transfer = prefilled_at and max(0.0, prefilled_at - self._first_leg.ended_at)
            queue, prefill, _ = _seconds(self._first_leg.summary.engine)
            prefilled_at = self._first_leg.ended_at
        if self.sent_at and prefill is not None and prefilled_at is not None:
            # The engine's clock is not ours, so its stages are held within the time that we saw.
            left = max(0.0, prefilled_at - self.sent_at)
            queue = queue and min(queue, left)
            prefill = min(prefill, left - (queue or 0))
            network = left - prefill - (queue or 0)
        return {
            "network": network,
            "engine_queue": queue,
            "prefill": prefill,
            "transfer": transfer,
            "decode": decode,
        }

    def timings_ms(self) -> dict[str, float | None]:
        """Before the end, only the stages that are over."""
        times: dict[str, float | None] = {
            "receive": self.receive_s,
            "predict": self.predict_s,
            "queue": self.queue_s,
        }
        first_token_at = self.first_token_at
        if self.ended_at:
            times |= self._worker_stages(self.ended_at) | {"send": self.send_s}
            total = self.ended_at - self.received_at
            times |= {"unattributed": max(0.0, total - sum(filter(None, times.values()))), "total": total}
            times["stalls"] = self.stalls_s
            if not first_token_at and (decode := times["decode"]) is not None:
                first_token_at = self.ended_at - decode
        times["first_token"] = first_token_at and first_token_at - self.received_at
        return {name: value and round(value * 1000, 3) for name, value in times.items()}

    def timeline(self) -> Timeline:
        prediction, first_leg = self.prediction, self._first_leg
        prompt_tokens = self.summary.prompt_tokens or self.prompt_tokens
        return Timeline(
            timestamp=round(time.time() - time.monotonic() + self.received_at, 6),
            id=self.id,
            api=self.api,
            operation=self.route.operation,
            client=self.client,
            tenant=self.tenant,
            tier=self.tier,
            ending=self.ending.label,
            service=self.service,
            model=self.model,
            revision=self.revision,
            home=self.home or None,
            pool=self.pool or None,
            worker=self.worker or None,
            worker_age_s=self.worker_age_s,
            hand_off=self.hand_off,
            prefill_pool=first_leg.pool if first_leg else None,
            prefill_worker=first_leg.worker if first_leg else None,
            prefill_rank=None if self.is_rank_unknown else self.prefill_rank,
            attempts=self.attempts,
            predicted_tokens=prediction.tokens if prediction else None,
            predicted_p90=prediction.p90 if prediction else None,
            prompt_tokens=prompt_tokens,
            repeated_tokens=prompt_tokens and round(prompt_tokens * self.repeated_share),
            repeats=None if self.is_rank_unknown else self.repeats,
            cached_tokens=self.summary.cached_tokens,
            output_tokens=self.summary.output_tokens,
            choices=self.choices,
            finish_reason=self.summary.finish_reason,
            timings_ms=self.timings_ms(),
        )
