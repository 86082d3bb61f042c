"""Moves a model's median and p90 to where the traffic says that they are, one answer at a time."""

import math
from collections import OrderedDict

import msgspec

_MAX_GROUPS = 1000
_GROUP_HEAD_START = 20
"""A new group begins where all traffic stands, as if it had seen this many answers."""
_LEAST_STEP = 0.025


class Offsets(msgspec.Struct, array_like=True):
    """In log(1 + tokens). The p90's is on top of the median's."""

    seen: int = 0
    median: float = 0.0
    p90: float = 0.0

    def applied(self, raw: tuple[float, float]) -> tuple[float, float]:
        return raw[0] + self.median, max(raw[0], raw[1] + self.p90) + self.median

    def observe(self, raw: tuple[float, float], length: float, known_below: float) -> None:
        """A step of quantile regression. Whether a length is over a quantile is known only below its cap."""
        median, p90 = self.applied(raw)
        self.seen += 1
        step = max(_LEAST_STEP, 3 / (self.seen + 5))
        if median < known_below:
            error = length - median if length < known_below else math.inf
            self.median += step * max(-0.5, min(0.5, error / 0.4))
        if p90 < known_below:
            # Compared in whole tokens, as it is used: many short answers are exactly as long as their p90.
            missed = math.expm1(length) > max(1, round(math.expm1(min(p90, 14)))) + 0.01
            self.p90 = max(-3.0, self.p90 + 2 * step * (missed - 0.1))


class Calibration:
    """A group is one caller with one system prompt, set of tools, format and reasoning effort."""

    def __init__(self, overall: Offsets | None = None, groups: dict[int, Offsets] | None = None) -> None:
        self.overall = overall or Offsets()
        self.groups = OrderedDict(groups or {})

    def applied(self, group: int, raw: tuple[float, float]) -> tuple[float, float]:
        return self.groups.get(group, self.overall).applied(raw)

    def merge(self, overall: Offsets, groups: dict[int, Offsets]) -> None:
        """Takes another router's offsets for the same model, wherever they rest on more answers."""
        if overall.seen > self.overall.seen:
            self.overall = overall
        for group, offsets in groups.items():
            if group not in self.groups or offsets.seen > self.groups[group].seen:
                self.groups[group] = offsets
                self.groups.move_to_end(group)
        while len(self.groups) > _MAX_GROUPS:
            self.groups.popitem(last=False)

    def observe(self, group: int, raw: tuple[float, float], length: float, known_below: float) -> None:
        if group not in self.groups:
            start = min(self.overall.seen, _GROUP_HEAD_START)
            self.groups[group] = Offsets(start, self.overall.median, self.overall.p90)
            if len(self.groups) > _MAX_GROUPS:
                self.groups.popitem(last=False)
        self.groups.move_to_end(group)
        for offsets in (self.groups[group], self.overall):
            offsets.observe(raw, length, known_below)
