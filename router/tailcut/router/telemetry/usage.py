"""Each tenant's totals, as metrics. A tenant's name comes only from a keys file, so no caller can add a
series.

There are many of these series, so they are written here in Prometheus' text format. Through OpenTelemetry's
SDK, a scrape would hold up every stream for many times as long. OTLP gets them from a thread of its own.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from opentelemetry.metrics import Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

from tailcut.core.endings import Ending
from tailcut.router.telemetry import otlp
from tailcut.router.telemetry.metering import Metered

_DESCRIPTIONS = {
    "tokens": "Tokens by kind: prompt, cached (a part of prompt) or output.",
    "gpu_seconds": "GPU time, by the learned costs.",
    "cost": "That GPU time at its price, where every pool has one.",
    "objective_requests": "Requests by whether they met their objective: on_time or late.",
    "requests": "Requests by ending.",
}
_ENDINGS = [ending for ending in Ending if ending is not Ending.UNAUTHENTICATED]
_SERIES: list[tuple[str, dict[str, str]]] = [
    *(("tokens", {"kind": kind}) for kind in ("prompt", "cached", "output")),
    ("gpu_seconds", {}),
    ("cost", {}),
    *(("objective_requests", {"outcome": outcome}) for outcome in ("on_time", "late")),
    *(("requests", {"ending": ending.label}) for ending in _ENDINGS),
]
"""The series of one account, with their own labels. They begin with the fields of `Metered`, in order."""
_ON_TIME, _LATE = len(Metered._fields), len(Metered._fields) + 1
_PLACE_OF_ENDING = {ending: _LATE + 1 + place for place, ending in enumerate(_ENDINGS)}
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class Account(NamedTuple):
    """The labels that all of its series have. Without keys, the tenant is empty."""

    tenant: str
    model: str
    tier: str


def _as_text(labels: dict[str, str]) -> str:
    return ",".join(f'{name}="{value.translate(_ESCAPES)}"' for name, value in labels.items())


class Usage:
    """The totals since this router started."""

    def __init__(self, possible: Callable[[], Iterable[Account]]) -> None:
        """`possible` gives the accounts that a request could be counted in now."""
        self._possible = possible
        self._totals: dict[Account, list[float]] = {}
        self._provider: MeterProvider | None = None
        if exporter := otlp.exporter("METRICS"):
            reader = PeriodicExportingMetricReader(exporter)
            self._provider = MeterProvider([reader], otlp.resource(), shutdown_on_exit=False)
            meter = self._provider.get_meter("tailcut")
            for name, description in _DESCRIPTIONS.items():
                observe = functools.partial(self._observations, name)
                meter.create_observable_counter(f"tailcut.tenant.{name}", [observe], description=description)

    def _totals_of(self, account: Account) -> list[float]:
        return self._totals.get(account) or self._totals.setdefault(account, [0] * len(_SERIES))

    def add(self, account: Account, ending: Ending, used: Metered, on_time: bool | None) -> None:
        if ending is Ending.UNAUTHENTICATED:
            return
        totals = self._totals_of(account)
        for place, amount in enumerate(used):
            totals[place] += amount
        if on_time is not None:
            totals[_ON_TIME if on_time else _LATE] += 1
        totals[_PLACE_OF_ENDING[ending]] += 1

    def open_accounts(self) -> None:
        """Prometheus sees the first increase of a series only if it has seen that series at zero."""
        for account in self._possible():
            self._totals_of(account)

    def text(self) -> bytes:
        self.open_accounts()
        accounts = [(_as_text(account._asdict()), totals) for account, totals in self._totals.items()]
        lines = []
        for name, description in _DESCRIPTIONS.items():
            metric = f"tailcut_tenant_{name}_total"
            lines.append(f"# HELP {metric} {description}\n# TYPE {metric} counter\n")
            for place, (of_metric, labels) in enumerate(_SERIES):
                if of_metric == name:
                    own = f",{_as_text(labels)}" if labels else ""
                    lines += [f"{metric}{{{shared}{own}}} {totals[place]}\n" for shared, totals in accounts]
        return "".join(lines).encode(errors="replace")

    def _observations(self, name: str, _: object) -> Iterator[Observation]:
        for account, totals in self._totals.copy().items():
            for (of_metric, labels), total in zip(_SERIES, totals, strict=True):
                if of_metric == name:
                    yield Observation(total, account._asdict() | labels)

    @property
    def is_exported(self) -> bool:
        return self._provider is not None

    def close(self) -> None:
        if self._provider:
            self._provider.shutdown(timeout_millis=3000)
