"""Opens whatever a user gives as a workload, and says where its predictions come from."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tailcut.core.errors import InputError
from tailcut.router.predict.model import Predictor
from tailcut.tools.readers.columns import Hints
from tailcut.tools.readers.report import Report
from tailcut.tools.readers.traffic import HoldsSessionsError, Traffic
from tailcut.tools.simulator import workload
from tailcut.tools.traffic.arrivals import Floats, poisson, replayed, spread
from tailcut.tools.traffic.prompts import drawn, made_up
from tailcut.tools.traffic.sessions import read_sessions

_REAL = "predictions by the real predictor"


@dataclass
class Source:
    """A workload, as read from a file."""

    requests: list[workload.Request]
    times: Floats | None
    predictions: str
    report: Report

    @property
    def has_sessions(self) -> bool:
        return any(request.after for request in self.requests)

    def stream(self, count: int | None, seed: int) -> list[workload.Request]:
        """A trace or sessions in their own order, and prompts shuffled."""
        size = len(self.requests)
        if self.times is None and not self.has_sessions:
            return workload.repeated(self.requests, drawn(size, count or 10_000, seed))
        return workload.repeated(self.requests, [index % size for index in range(count or size)])

    def arrivals(self, count: int, rate: float | None, seed: int, pattern: str | None = None) -> Floats:
        """A trace's own, unless `pattern` is steady or bursts. Any other needs a `rate`."""
        if self.times is not None and not pattern:
            return replayed(self.times, count, rate)
        return poisson(count, rate or 1, seed, bursts=pattern != "steady" and not self.has_sessions)


def _tau(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (tau := float(text)) <= 1:
            return tau
    raise InputError(f"--predictions takes true, random or a Kendall tau from 0 to 1, not {text!r}")


def _of_sessions(path: Path, cap: int | None) -> Source:
    report = Report(path)
    requests = workload.of_sessions(read_sessions(path, report), cap)
    prompt, answer = (np.median(sizes) for sizes in workload.sizes(requests))
    sessions = sum(not request.after for request in requests)
    report.facts = [
        f"{len(requests):,} turns of {sessions:,} sessions",
        f"median prompt {prompt:,.0f} tokens, answer {answer:,.0f}",
    ]
    return Source(requests, None, "", report)


def _of_file(path: Path, hints: Hints | None, predictor: Path | None, cap: int | None, seed: int) -> Source:
    """Its predictions are empty where it has neither text nor predictions of its own."""
    try:
        traffic = Traffic(path, hints)
    except HoldsSessionsError:
        return _of_sessions(path, cap)
    entries = traffic.sized(traffic.answered())
    has_text, times = all(entry.row for entry in entries), None
    if traffic.has_times:
        entries = traffic.timed(entries)
        times = spread(np.array([entry.at_s for entry in entries]), seed)
    if has_text:
        rows = [entry.row for entry in entries if entry.row]
        requests, predictions = workload.of_rows(rows, Predictor.load(predictor), cap), _REAL
    else:
        requests = workload.of_trace(entries, traffic.block_tokens, cap)
        predictions = "predictions as logged" if all(entry.prediction for entry in entries) else ""
    return Source(workload.in_sessions(requests, entries), times, predictions, traffic.describe(entries))


def opened(
    path: Path | None,
    predictions: str | None = None,
    predictor: Path | None = None,
    cap: int | None = None,
    seed: int = 0,
    hints: Hints | None = None,
) -> Source:
    if path:
        source = _of_file(path, hints, predictor, cap, seed)
    else:
        requests = workload.of_rows(made_up(3000, seed), Predictor.load(predictor), cap)
        source = Source(requests, None, _REAL, Report(Path()))
    predictions = predictions or (None if source.predictions else str(workload.DEFAULT_TAU))
    if predictions == "random":
        source.requests, source.predictions = workload.at_random(source.requests, seed), "random predictions"
    elif predictions == "true":
        source.requests, source.predictions = (
            workload.foreseen(source.requests),
            "true lengths as predictions",
        )
    elif predictions:
        source.requests = workload.with_errors(source.requests, _tau(predictions), seed)
        source.predictions = f"predictions modelled at Kendall tau {_tau(predictions):g}"
    return source


def mixed(sources: Sequence[Source], seed: int) -> Source:
    """Several applications on one service. Each is stretched over the span of the longest trace."""
    spans_s = [source.times[-1] for source in sources if source.times is not None]
    requests, times = [], []
    for number, source in enumerate(sources):
        own = (
            poisson(len(source.requests), 1, seed + number, bursts=False)
            if source.times is None
            else source.times
        )
        times.append(own / max(own[-1], 1e-9) * max(spans_s, default=1))
        requests += [workload.unrelated(request, number) for request in source.stream(len(own), seed)]
    requests, merged = workload.in_order(requests, np.concatenate(times))
    predictions = ", ".join(dict.fromkeys(source.predictions for source in sources))
    return Source(requests, merged if spans_s else None, predictions, Report(Path()))
