"""Options that several commands have."""

import math
import re
from pathlib import Path
from typing import Annotated, Literal

from typer import BadParameter, Option

from tailcut.core.errors import InputError
from tailcut.tools.readers.columns import SPELLINGS, Hints

POLICIES = (
    "tailcut, or a rival: round-robin, least-loaded, lmetric, llm-d-sticky, llm-d-weighted, dynamo, "
    "llm-d-pd or dynamo-pd."
)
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
ModelConfig = Annotated[
    Path | None, Option("--config", help="The model's config.json or its folder. Default: from the hub.")
]
TimingSource = Annotated[
    Literal["auto", "aiconfigurator", "bandwidth"],
    Option("--timing", help="Measured kernels where there are any, or the GPU's bandwidth and compute."),
]
Seed = Annotated[int, Option(min=0, help="Of the arrivals and the order of prompts.")]
ApiKey = Annotated[str | None, Option(envvar="TAILCUT_API_KEY", help="Sent as a bearer token.")]


_READING = "Reading a file"
_ROLES = (
    "time",
    "prompt",
    "request",
    "response",
    "prompt_tokens",
    "output_tokens",
    "blocks",
    "model",
    "status",
    "from_cache",
    "session",
    "delay",
)
Column = Annotated[
    list[str] | None,
    Option(
        metavar="ROLE=NAME",
        rich_help_panel=_READING,
        help=f"The column, or a path such as usage.input, for one of: {', '.join(_ROLES)}.",
    ),
]
TimeUnit = Annotated[
    Literal["s", "ms", "us", "ns"] | None, Option(rich_help_panel=_READING, help="Of times that are numbers.")
]
BlockTokens = Annotated[
    int | None, Option(min=1, rich_help_panel=_READING, help="Tokens for each of hash_ids.")
]
DayFirst = Annotated[
    bool | None,
    Option("--day-first/--month-first", rich_help_panel=_READING, help="For dates such as 01/02/2026."),
]
Turns = Annotated[
    Literal["new", "whole"] | None,
    Option(
        rich_help_panel=_READING, help="Whether a session's row has only new tokens, or its whole prompt."
    ),
]
Service = Annotated[
    str | None,
    Option(rich_help_panel=_READING, help="Whose requests to read, in a log of several models; or all."),
]


def hints_of(
    columns: list[str] | None,
    time_unit: str | None = None,
    block_tokens: int | None = None,
    day_first: bool | None = None,
    service: str | None = None,
    turns: str | None = None,
) -> Hints:
    pairs = [text.partition("=")[::2] for text in columns or ()]
    if not all(role in SPELLINGS and name for role, name in pairs):
        raise InputError(f"--column takes ROLE=NAME, where the role is one of: {', '.join(_ROLES)}")
    return Hints(dict(pairs), time_unit, block_tokens, day_first, service, turns)


def positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise BadParameter("must be a number above zero")
    return value


def duration_s(text: str) -> float:
    from tailcut.core.spec.section import DURATION, seconds

    if not re.match(DURATION, text):
        raise InputError(f"{text!r} is not a duration such as 250ms, 30s or 5m")
    return seconds(text)
