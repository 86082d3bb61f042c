"""How much counters rose over a period, exactly.

PromQL's `increase` extrapolates, and misses what a new router counted before its first scrape. Neither will
do for a bill. Here a series counts from its last sample before the period, or from zero if it is new, to its
last sample in the period. So periods that adjoin add up. Samples are fetched one by one only around the
moments at which a counter fell, as it does when a router restarts at the same address.
"""

import itertools
from collections import defaultdict
from urllib.parse import urlencode

import msgspec

from tailcut.core.errors import InputError
from tailcut.core.http.client import Origin, TransportError

Series = frozenset[tuple[str, str]]
"""Its labels, without the metric's name."""

_LOOK_BACK_S = 7 * 86_400
"""For the last sample before a period. What a longer gap in scraping hides is reported, and not counted."""
_ONE_BY_ONE_S = 300
"""A stretch this short has few enough samples to fetch them all."""
_TIMEOUT_S = 130
"""Prometheus gives a query two minutes."""


class _Result(msgspec.Struct):
    metric: dict[str, str]
    value: tuple[float, str] | None = None
    values: list[tuple[float, str]] = []


class _Data(msgspec.Struct):
    result: list[_Result]


class _Reply(msgspec.Struct):
    status: str
    data: _Data | None = None
    error: str = ""


def _span(seconds: float) -> str:
    return f"[{max(1, round(seconds * 1000))}ms]"


class Prometheus:
    """Any server that has its query API."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin

    async def _query(self, query: str, at: float) -> dict[Series, list[float]]:
        path = f"/api/v1/query?{urlencode({'query': query, 'time': f'{at:.3f}'})}"
        try:
            fetched = await self._origin.fetch(path.encode(), timeout_s=_TIMEOUT_S)
        except TransportError as error:
            raise InputError(f"cannot reach Prometheus at {self._origin.url}: {error}") from None
        try:
            reply = msgspec.json.decode(fetched.body, type=_Reply)
        except ValueError:
            hint = "give --token" if fetched.status in (401, 403) else "is it Prometheus?"
            raise InputError(f"{self._origin.url} answered a query with {fetched.status}: {hint}") from None
        if reply.data is None:
            raise InputError(f"Prometheus refused the query {query}: {reply.error[:300]!r}")
        found: dict[Series, list[float]] = {}
        for each in reply.data.result:
            labels = {name: text for name, text in each.metric.items() if name != "__name__"}
            samples = [each.value] if each.value else each.values
            found[frozenset(labels.items())] = [float(text) for _, text in samples]
        return found

    async def last_values(self, selector: str, start: float, end: float) -> dict[Series, list[float]]:
        return await self._query(f"last_over_time({selector}{_span(end - start)})", end)

    async def last_before(self, selector: str, at: float) -> dict[Series, list[float]]:
        return await self.last_values(selector, at - _LOOK_BACK_S, at)

    async def samples(self, selector: str, start: float, end: float) -> dict[Series, list[float]]:
        """Of each series: the first and the last sample of the period, and those on both sides of a fall."""
        within = f"{selector}{_span(end - start)}"
        if not await self._query(f"resets({within}) > 0", end):
            parts = [await self._query(f"{which}_over_time({within})", end) for which in ("min", "max")]
        elif end - start <= _ONE_BY_ONE_S:
            return await self._query(within, end)
        else:
            middle = round((start + end) / 2)
            parts = [await self.samples(selector, start, middle), await self.samples(selector, middle, end)]
        joined: dict[Series, list[float]] = defaultdict(list)
        for part in parts:
            for series, values in part.items():
                joined[series] += values
        return joined


def rise(values: list[float]) -> float:
    """A counter that has fallen began again from zero."""
    return sum(new - old if new >= old else new for old, new in itertools.pairwise(values))
