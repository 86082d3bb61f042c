"""What happened to each request of a run, and the table and plot made of that."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.table import Table
from rich.text import Text

from tailcut.core.errors import InputError, require_extra
from tailcut.core.stats import in_words
from tailcut.tools.traffic.arrivals import Floats

CLASSES = ("short", "medium", "long")
"""Thirds of the requests, by the time that each would take alone, prefill included."""
MEASURES = ("queue_wait", "first_token", "between_tokens", "total")
QUANTILES = {"p50": 0.5, "p95": 0.95, "p99": 0.99}
Summary = dict[str, Any]


def thirds(unloaded: Floats) -> NDArray[np.int64]:
    return np.asarray(np.argsort(np.argsort(unloaded, kind="stable")) * 3 // len(unloaded))


@dataclass
class Outcomes:
    """Seconds, by request. Infinity is a refusal or an error, so that it counts against every percentile."""

    arrival: Floats
    output_tokens: Floats
    unloaded: Floats
    """The time that the request would take alone."""
    queue_wait: Floats
    """NaN where the server does not say."""
    first_token: Floats
    total: Floats
    gaps: Floats
    """Times between tokens."""
    gap_counts: Floats
    """How often each of `gaps` was met by each class."""
    more: Summary = field(default_factory=dict)

    @property
    def on_time(self) -> NDArray[np.bool_]:
        return self.total <= 0.5 + 3 * self.unloaded


def _quantiles(values: Floats, counts: Floats | None = None) -> dict[str, float | None]:
    counts = np.ones(len(values)) if counts is None else counts
    known = ~np.isnan(values) & (counts > 0)
    if not known.any():
        return dict.fromkeys(QUANTILES)
    found = np.quantile(values[known], list(QUANTILES.values()), weights=counts[known], method="inverted_cdf")
    return dict(zip(QUANTILES, found.round(5).tolist(), strict=True))


def summarise(run: Outcomes) -> Summary:
    classes, done = thirds(run.unloaded), np.isfinite(run.total)
    span_s = float((run.arrival + run.total)[done].max() - run.arrival.min()) if done.any() else math.inf
    summary: Summary = {
        "requests": len(done),
        "failed": int((~done).sum()),
        "on_time": round(float(run.on_time.mean()), 4),
        "requests_per_second": round(int(done.sum()) / span_s, 2),
        "tokens_per_second": round(float(run.output_tokens[done].sum()) / span_s, 1),
    }
    for index, name in enumerate((*CLASSES, "all")):
        chosen = classes >= 0 if name == "all" else classes == index
        counts = run.gap_counts.sum(axis=1) if name == "all" else run.gap_counts[:, index]
        summary[name] = {
            m: _quantiles(run.gaps, counts) if m == "between_tokens" else _quantiles(getattr(run, m)[chosen])
            for m in MEASURES
        }
    return summary | run.more


def for_json(value: Any) -> Any:
    """JSON has no infinity: a percentile that falls on a failed request reads "failed"."""
    if isinstance(value, dict):
        return {key: for_json(item) for key, item in value.items()}
    return "failed" if value == math.inf else value


def _cell(value_s: float | None) -> str:
    if value_s is None or value_s == math.inf:
        return "-" if value_s is None else "failed"
    return f"{value_s * 1000:.1f} ms" if 0 < value_s < 0.0995 else in_words(value_s)


def table(title: str, summary: Summary) -> Table:
    shares = (
        "on_time",
        "delayed",
        "utilisation",
        "padding_waste",
        "prefix_hit_rate",
        "minutes_within_objective",
    )
    totals = [
        f"{name.replace('_', ' ')} {value:{'.1%' if name in shares else ',.6g'}}"
        for name, value in summary.items()
        if isinstance(value, int | float)
    ]
    caption = Text("; ".join(totals) + "\n")
    shown = Table("", "class", *QUANTILES, title=Text(title), caption=caption, box=None, min_width=64)
    shown.title_justify = shown.caption_justify = "left"
    for column in shown.columns[2:]:
        column.justify = "right"
    for measure in MEASURES:
        for name in (*CLASSES, "all"):
            label = measure.replace("_", " ") if name == CLASSES[0] else ""
            shown.add_row(label, name, *map(_cell, summary[name][measure].values()))
    return shown


def comparison(summaries: Mapping[str, Summary]) -> Table:
    """The figures that matter most, with a column for each run."""
    shown = Table("side by side", box=None)
    for name in summaries:
        shown.add_column(Text(name), justify="right")
    rows = (
        ("short", "total", "p99"),
        ("all", "first_token", "p95"),
        ("all", "total", "p50"),
        ("all", "total", "p99"),
    )
    for name, measure, quantile in rows:
        cells = (_cell(summary[name][measure][quantile]) for summary in summaries.values())
        shown.add_row(f"{name}: {measure.replace('_', ' ')} {quantile}", *cells)
    shown.add_row("on time", *(f"{summary['on_time']:.1%}" for summary in summaries.values()))
    return shown


def check_plot(path: Path | None) -> None:
    """Before a long run, rather than after it."""
    if path:
        require_extra("plot", "matplotlib")
        if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
            raise InputError(f"--plot takes a .png, .svg or .pdf file in a folder that exists, not {path}")


def plot(runs: Mapping[str, Outcomes], title: str, path: Path) -> None:
    """The share of requests slower than each time, where a tail is easy to see."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    figure = Figure(figsize=(9, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, heading in zip(
        figure.subplots(1, 2, sharey=True), ("shortest third", "all requests"), strict=True
    ):
        for name, run in runs.items():
            times = np.sort(run.total if heading == "all requests" else run.total[thirds(run.unloaded) == 0])
            axes.loglog(times, 1 - np.arange(len(times)) / max(1, len(times)), label=name.replace("$", r"\$"))
        # The quicker half is of no interest in a plot of the tail.
        if halves := [np.median(line.get_xdata()) for line in axes.lines if np.size(line.get_xdata())]:
            axes.set_xlim(left=min(max(1e-4, min(halves) / 2), 1e4))
        axes.axhline(0.01, color="grey", linestyle=":", label="p99")
        axes.set(title=heading, xlabel="total time (s)", ylim=(1e-3, 1.1))
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(lambda seconds, _: f"{seconds:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    figure.axes[0].set_ylabel("share that took longer")
    figure.legend(
        *figure.axes[1].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
