"""Counts what becomes of one revision's requests, by which a rollout is judged."""

from collections import deque

import msgspec

from tailcut.core.endings import Ending
from tailcut.core.stats import Outcomes, observe
from tailcut.core.tiers import FLEX
from tailcut.core.timeline import Timeline

_RECENT = 200


class OutcomeBook:
    """A request that its client or a full queue ended says nothing of the revision."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._totals = Outcomes()
        self._recent: deque[bool] = deque(maxlen=_RECENT)

    def failed(self) -> None:
        self._totals.errors += 1
        self._recent.append(True)

    def ended(self, timeline: Timeline) -> None:
        if timeline.ending == Ending.WORKER_FAILED.label:
            self.failed()
        elif timeline.ending == Ending.COMPLETED.label and timeline.tier != FLEX:
            totals, times = self._totals, timeline.timings_ms
            totals.answers += 1
            totals.output_tokens += timeline.output_tokens or 0
            observe(totals.total, (times["total"] or 0) / 1000)
            if times["first_token"]:
                observe(totals.first_token, times["first_token"] / 1000)
            self._recent.append(False)

    def snapshot(self) -> Outcomes:
        return msgspec.structs.replace(
            self._totals, recent=len(self._recent), recent_errors=sum(self._recent)
        )
