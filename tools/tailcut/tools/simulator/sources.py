"""Opens whatever a user gives as a workload, and says where its predictions come from."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tailcut.core.errors import InputError
from tailcut.core.files.prompts import read_rows
from tailcut.core.files.text import BadRows
from tailcut.router.predict.model import Predictor
from tailcut.tools.simulator import workload
from tailcut.tools.traffic.arrivals import Floats
from tailcut.tools.traffic.prompts import drawn, made_up
from tailcut.tools.traffic.trace import is_trace, read_trace


@dataclass
class Source:
    """A workload, as read from a file."""

    requests: list[workload.Request]
    times: Floats | None
    predictions: str
    bad: BadRows

    def stream(self, count: int | None, seed: int) -> list[workload.Request]:
        """A trace in its own order, and prompts shuffled."""
        size = len(self.requests)
        if self.times is None:
            return workload.repeated(self.requests, drawn(size, count or 10_000, seed))
        return workload.repeated(self.requests, [index % size for index in range(count or size)])


def _tau(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (tau := float(text)) <= 1:
            return tau
    raise InputError(f"--predictions takes true, random or a Kendall tau from 0 to 1, not {text!r}")


def opened(
    path: Path | None,
    predictions: str | None = None,
    predictor: Path | None = None,
    cap: int | None = None,
    seed: int = 0,
) -> Source:
    if path and is_trace(path):
        entries, bad = read_trace(path)
        times = np.array([entry.at_s for entry in entries])
        source = Source(workload.of_trace(entries, cap), times, "predictions as logged", bad)
        if not all(entry.prediction for entry in entries):
            predictions = predictions or str(workload.DEFAULT_TAU)
    else:
        rows, bad = read_rows(path, labelled=True) if path else (made_up(3000, seed), BadRows(Path()))
        requests = workload.of_rows(rows, Predictor.load(predictor), cap)
        source = Source(requests, None, "predictions by the real predictor", bad)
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
