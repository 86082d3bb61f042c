"""Options that several commands have."""

import math
import re
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from tailcut.core.errors import InputError

POLICIES = "tailcut, or a rival: round-robin, least-loaded, lmetric, llm-d-sticky, llm-d-weighted or dynamo."
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Host = Annotated[str, Option(help="Address to listen on. Without --api-keys, anyone there may call.")]
PredictorFolder = Annotated[
    Path | None, Option("--predictor", metavar="DIR", help="A trained predictor. Default: the shipped one.")
]
Plot = Annotated[
    Path | None, Option(metavar="FILE", help="Draw the latency distribution: .png, .svg or .pdf.")
]
_PREDICTIONS = (
    "What the router is told: a Kendall tau from 0 to 1 for a predictor that good, true, or random. "
    "Default: the real predictor for prompts, a request log's own, and 0.3 for other traces."
)
Predictions = Annotated[str | None, Option(help=_PREDICTIONS)]
Seed = Annotated[int, Option(min=0, help="Of the arrivals and the order of prompts.")]
ApiKey = Annotated[str | None, Option(envvar="TAILCUT_API_KEY", help="Sent as a bearer token.")]


def positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise BadParameter("must be a number above zero")
    return value


def duration_s(text: str) -> float:
    from tailcut.core.spec.section import DURATION, seconds

    if not re.match(DURATION, text):
        raise InputError(f"{text!r} is not a duration such as 250ms, 30s or 5m")
    return seconds(text)
