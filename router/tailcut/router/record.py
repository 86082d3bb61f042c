"""The facts of one request as they become known, and the timeline that they add up to."""

import operator
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from tailcut.core.endings import Ending
from tailcut.core.timeline import Timeline
from tailcut.router.predict.learner import Guess
from tailcut.router.routes import CHAT, Route
from tailcut.router.summary import EngineTimes, Summary

_STALL_FACTOR = 4
_STALL_FLOOR_S = 0.025
safe_word = re.compile(r"[\w.:/=+@-]{1,128}", re.ASCII).fullmatch
"""Whether a caller's string is fit for a header and a log."""


def stalls_s(reads: list[float]) -> float:
    """The time lost in gaps between tokens that are several times the usual gap."""
    gaps = [gap for gap in map(operator.sub, reads[1:], reads) if gap >= 0]
    if len(gaps) < 3:
        return 0.0
    gaps.sort()
    usual = gaps[len(gaps) // 2]
    limit = max(_STALL_FACTOR * usual, usual + _STALL_FLOOR_S)
    return sum([gap - usual for gap in gaps if gap > limit]) if gaps[-1] > limit else 0.0


@dataclass(slots=True)
class Record:
    api: str
    headers: Mapping[str, str]
    """HTTP headers or gRPC metadata."""
    client: str
    received_at: float
    route: Route = CHAT
    id: str = ""
    tenant: str = ""
    ending: Ending = Ending.INTERNAL
    prediction: Guess | None = None
    prompt_tokens: int | None = None
    choices: int = 1
    home: str = ""
    pool: str = ""
    worker: str = ""
    worker_age_s: float | None = None
    attempts: int = 0
    summary: Summary = field(default_factory=Summary)
    receive_s: float = 0.0
    predict_s: float = 0.0
    queue_s: float = 0.0
    send_s: float = 0.0
    """Time in which the client was not reading."""
    stalls_s: float | None = None
    sent_at: float | None = None
    """To the worker that gave the first token."""
    first_token_at: float | None = None
    requeued_s: float = 0.0
    """The part of `queue_s` that came after the first token."""
    ended_at: float | None = None

    def __post_init__(self) -> None:
        given = self.headers.get("x-request-id", "")
        self.id = given if safe_word(given) else os.urandom(12).hex()

    def _worker_stages(self, ended_at: float) -> dict[str, float | None]:
        engine = self.summary.engine or EngineTimes()
        if self.first_token_at and self.attempts > 1 and self.requeued_s:
            engine = EngineTimes()  # its figures are those of a continuation
        queue, prefill, decode = (
            None if ms is None else max(0.0, ms / 1000)
            for ms in (engine.queue_time_ms, engine.time_to_first_token_ms, engine.generation_time_ms)
        )
        if self.first_token_at:
            decode = max(0.0, ended_at - self.first_token_at - self.send_s - self.requeued_s)
        network = None
        if self.sent_at and prefill is not None and decode is not None:
            # The engine's clock is not ours, so its stages are held within the time that we saw.
            left = max(0.0, (self.first_token_at or ended_at - decode) - self.sent_at)
            queue = queue and min(queue, left)
            prefill = min(prefill, left - (queue or 0))
            network = left - prefill - (queue or 0)
        return {"network": network, "engine_queue": queue, "prefill": prefill, "decode": decode}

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
        prediction = self.prediction
        return Timeline(
            timestamp=round(time.time() - time.monotonic() + self.received_at, 6),
            id=self.id,
            api=self.api,
            operation=self.route.operation,
            client=self.client,
            tenant=self.tenant,
            ending=self.ending.label,
            home=self.home or None,
            pool=self.pool or None,
            worker=self.worker or None,
            worker_age_s=self.worker_age_s,
            attempts=self.attempts,
            predicted_tokens=prediction.tokens if prediction else None,
            predicted_p90=prediction.p90 if prediction else None,
            prompt_tokens=self.summary.prompt_tokens or self.prompt_tokens,
            output_tokens=self.summary.output_tokens,
            choices=self.choices,
            finish_reason=self.summary.finish_reason,
            timings_ms=self.timings_ms(),
        )
