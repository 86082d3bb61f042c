"""A request's objective: the service's, or its key's, as changed by llm-d's headers.

With a key, a header can only loosen it. One that would tighten it is ignored, since a gateway may send the
same headers for every client.
"""

import bisect
import math
from collections.abc import Mapping

from tailcut.core.endings import Ending, RequestError
from tailcut.core.files.keys import Key
from tailcut.core.goal import Goal

FIRST_TOKEN_HEADER = "x-llm-d-slo-ttft-ms"
TOKEN_HEADER = "x-llm-d-slo-tpot-ms"
_STEPS_MS: list[int] = [
    step * 10**power for power in range(6) for step in (10, 15, 20, 25, 30, 40, 50, 60, 80)
]
"""A header's value is rounded down to one of these, from 10 ms to about two hours. The autoscaler follows
each objective apart, so there must be few of them."""


def _seconds_in(headers: Mapping[str, str], name: str) -> float | None:
    if (given := headers.get(name)) is None:
        return None
    try:
        milliseconds = float(given)
    except ValueError:
        milliseconds = math.nan
    if not 0 <= milliseconds < math.inf:
        raise RequestError(Ending.INVALID, f"{name} must be a number of milliseconds")
    if milliseconds == 0:  # it has no objective of this kind
        return None
    return _STEPS_MS[max(0, bisect.bisect(_STEPS_MS, milliseconds) - 1)] / 1000


def goal_for(key: Key | None, headers: Mapping[str, str], services: Goal) -> Goal | None:
    """None where it is the service's."""
    goal = key.objective.goal(services) if key and key.objective else services
    if first_token_s := _seconds_in(headers, FIRST_TOKEN_HEADER):
        asked = goal._replace(measure="first_token", within_s=first_token_s)
        goal = asked if key is None or asked.patience_s >= goal.patience_s else goal
    if token_s := _seconds_in(headers, TOKEN_HEADER):
        goal = goal._replace(token_s=token_s if key is None else max(token_s, goal.token_s))
    return None if goal == services else goal
