"""A diagnosis as one HTML page, with no script and no outside asset. The templates escape every string."""

from typing import Any

import jinja2
import numpy as np

from tailcut.core.stats import in_words
from tailcut.router.explain.diagnosis import Diagnosis
from tailcut.router.explain.table import Table

_BARS = 50
_MOST_DOTS = 1500

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("tailcut.router.explain"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters["in_words"] = in_words


def _charts(table: Table) -> dict[str, Any]:
    """Every place is from 0 to 1, and total times are on a log scale."""
    logs = np.log(table.total + 1e-4)
    low, span = logs.min(), max(0.1, float(np.ptp(logs)))
    places = (logs - low) / span
    slowest = table.slowest
    counts, edges = np.histogram(places, _BARS, (0, 1))
    span_s = max(1e-3, table.arrival.max())
    return {
        "ticks": [(at, np.exp(low + at * span)) for at in np.linspace(0, 1, 5)],
        "most_in_a_bar": counts.max(),
        "bars": zip(
            edges,
            np.sqrt(counts / counts.max()),
            np.histogram(places[slowest], _BARS, (0, 1))[0] > counts / 2,
            strict=False,
        ),
        "bar_width": 1 / _BARS,
        "span_s": span_s,
        "dots": [
            (table.arrival[row] / span_s, places[row], slowest[row])
            for rows in (np.flatnonzero(~slowest), np.flatnonzero(slowest))
            for row in rows[:: 1 + len(rows) // _MOST_DOTS]
        ],
    }


def render(template: str, diagnosis: Diagnosis, table: Table | None, **facts: object) -> str:
    return _templates.get_template(template).render(
        diagnosis=diagnosis, charts=table and _charts(table), **facts
    )
