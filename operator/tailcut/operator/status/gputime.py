"""Where the GPUs' time has lately gone: to each tier, or to nothing."""

import math
from collections.abc import Mapping

from tailcut.core.scaling.windows import Window
from tailcut.core.tiers import TIERS

_MEMORY_S = 300.0
"""The span of the mean. It matches the default scaleDownAfter, so the shares explain the present count."""


class GpuTime:
    """A mean that fades, so that status does not flicker with each burst."""

    def __init__(self) -> None:
        self._gpu_s = dict.fromkeys(TIERS, 0.0)
        self._added_at = -math.inf

    def add(self, now: float, windows: Mapping[str, Window], gpus: Mapping[str, int]) -> None:
        """`gpus` gives the GPUs of one replica of each pool. A replica that has none counts as one."""
        kept = math.exp((self._added_at - now) / _MEMORY_S)
        self._added_at = now
        for tier in TIERS:
            more_s = sum(w.tier_seconds.get(tier, 0) * (gpus.get(pool) or 1) for pool, w in windows.items())
            self._gpu_s[tier] = kept * self._gpu_s[tier] + more_s

    def shares(self) -> dict[str, float] | None:
        if (total := sum(self._gpu_s.values())) < 1:
            return None
        return {tier: round(gpu_s / total, 2) for tier, gpu_s in self._gpu_s.items()}
