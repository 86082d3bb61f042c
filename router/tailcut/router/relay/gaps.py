"""When an answer's tokens came, and the time that it lost in stalls."""

import operator

_STALL_FACTOR = 4
_STALL_FLOOR_S = 0.025


class Gaps:
    """The times between reads from a worker, save those in which the client held the answer up."""

    def __init__(self) -> None:
        self._reads: list[float] = []
        self._before_last_pause: list[float] = []
        self.note_read = self._reads.append

    @property
    def last_read_at(self) -> float | None:
        return self._reads[-1] if self._reads else None

    @property
    def reads(self) -> int:
        """It is 0 once the client has held the answer up, since tokens then pile up between reads."""
        return 0 if self._before_last_pause else len(self._reads)

    def _since_last_pause(self) -> list[float]:
        return list(map(operator.sub, self._reads[1:], self._reads))

    def resumed(self, now: float) -> None:
        """The time since the last read was the client's, and is no gap."""
        self._before_last_pause += self._since_last_pause()
        self._reads[:] = [now]

    def stalls_s(self) -> float:
        """The time lost in gaps that are several times the usual gap."""
        gaps = sorted(self._before_last_pause + self._since_last_pause())
        if len(gaps) < 3:
            return 0.0
        usual = gaps[len(gaps) // 2]
        limit = max(_STALL_FACTOR * usual, usual + _STALL_FLOOR_S)
        return sum([gap - usual for gap in gaps if gap > limit]) if gaps[-1] > limit else 0.0
