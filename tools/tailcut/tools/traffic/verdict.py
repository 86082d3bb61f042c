"""Says in words whether a server did better than a baseline, or why the run cannot tell."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from rich.table import Table
from rich.text import Text

from tailcut.core.stats import in_words
from tailcut.tools.traffic.differences import CONFIDENCE, Difference
from tailcut.tools.traffic.report import Outcomes

LEAST_REQUESTS = 150
"""With fewer, not even the p90 of the short third has five requests beyond it."""
_IDLE_SHARE = 0.05
_MOST_FAILED = 0.01
_MOST_UNLIKE_LENGTHS = 0.2
_HICCUP_S = 0.05
_STARVED_PREDICTION_MS = 20
"""A prediction takes under a millisecond of CPU. One that takes this long was waiting for a core."""

Result = Literal["better", "worse", "cannot tell"]


@dataclass
class Verdict:
    """Of one server against the baseline."""

    result: Result
    reason: str
    next_step: str
    differences: Sequence[Difference]


def is_client_behind(run: Outcomes) -> bool:
    """Then its own delays are in the figures."""
    usual_s = float(np.median(np.nan_to_num(run.total, posinf=0)))
    return bool(run.more["send_delay_p99_ms"] / 1000 > max(_HICCUP_S, usual_s / 10))


def _listed(differences: Sequence[Difference], direction: str) -> str:
    return " and ".join(
        f'"{each.figure}" went from {in_words(each.baseline_s)} to {in_words(each.seconds)}'
        for each in differences
        if each.direction == direction
    )


def _what_spoils(baseline: Outcomes, other: Outcomes) -> tuple[Result, str, str] | None:
    count = len(baseline.total)
    failed, other_failed = (int(np.isinf(run.total).sum()) for run in (baseline, other))
    if max(failed, other_failed) > _MOST_FAILED * count:
        reason = f"{other_failed:,} of its {count:,} requests failed, and {failed:,} of the baseline's"
        is_worse = other_failed > 2 * failed + _MOST_FAILED * count
        return "worse" if is_worse else "cannot tell", reason, "Mend the errors above, and run it again."
    if behind := [run.more["send_delay_p99_ms"] for run in (baseline, other) if is_client_behind(run)]:
        reason = f"this client fell behind, and sent some requests {max(behind):,.0f} ms late"
        return "cannot tell", reason, "Run it with a CPU core of its own, or at a lower --rate."
    if count < LEAST_REQUESTS:
        reason = f"{count:,} requests are too few to measure a tail"
        return "cannot tell", reason, "Run it again with --requests 1000."
    tokens, other_tokens = (float(run.output_tokens.mean()) for run in (baseline, other))
    if abs(tokens - other_tokens) > _MOST_UNLIKE_LENGTHS * tokens:
        reason = f"its answers have {other_tokens:,.0f} tokens on average, and the baseline's {tokens:,.0f}"
        return "cannot tell", reason, "Check that both serve the same model with the same settings."
    return None


def _by_the_figures(
    baseline: Outcomes, other: Outcomes, found: Sequence[Difference]
) -> tuple[Result, str, str]:
    tails = [each for each in found if each.is_of_the_tail]
    gains, losses = _listed(tails, "better"), _listed(tails, "worse")
    if gains and not losses:
        costs = _listed(found, "worse")
        return (
            "better",
            gains + f". The price is that {costs}" * bool(costs),
            "Check it at your usual rate too.",
        )
    if (predict_ms := other.more.get("router_predict_p99_ms", 0)) > _STARVED_PREDICTION_MS:
        reason = (
            f"the router was short of CPU: some predictions took {predict_ms:,.0f} ms, instead of under 1"
        )
        return (
            "cannot tell",
            reason,
            "Give the router a core of its own with router.pod.cpu, and run it again.",
        )
    if gains:
        reason = f"it is a trade, since {gains}, but {losses}"
        return "cannot tell", reason, "Choose by the figure that matters more to your users."
    if losses:
        return "worse", losses, "If it is a Tailcut router, `tailcut explain` says where the time went."
    if (delayed := baseline.more["delayed"]) < _IDLE_SHARE:
        reason = (
            f"the engines were nearly idle, since only {delayed:.0%} of the baseline's requests were delayed"
        )
        return "cannot tell", reason, "Run it again with --find-rate, or with a higher --rate."
    if all(each.is_surely_small for each in tails):
        return "cannot tell", "their tails are level at this rate", "More requests would not change that."
    more = 4 * len(baseline.total)
    return "cannot tell", "the tails differ too little for so few requests", f"Run it with --requests {more}."


def judge(baseline: Outcomes, other: Outcomes, found: Sequence[Difference]) -> Verdict:
    """The tails of total time decide: that of short requests, and that of all."""
    return Verdict(*(_what_spoils(baseline, other) or _by_the_figures(baseline, other, found)), found)


def _signed(seconds: float) -> str:
    return "-+"[seconds >= 0] + in_words(abs(seconds))


def table(verdict: Verdict, baseline: str, other: str) -> Table:
    shown = Table("side by side", box=None)
    for heading in (baseline, other, f"difference ({CONFIDENCE:.0%} interval)"):
        shown.add_column(Text(heading), justify="right")
    shown.add_column("")
    for each in verdict.differences:
        low, high = map(_signed, each.interval_s)
        difference = f"{_signed(each.seconds - each.baseline_s)} ({low} to {high})"
        mark = each.direction if each.direction in ("better", "worse") else ""
        shown.add_row(each.figure, in_words(each.baseline_s), in_words(each.seconds), difference, mark)
    return shown


def in_a_sentence(verdict: Verdict, baseline: str, other: str) -> str:
    said = f"{other} is {verdict.result} than {baseline}"
    if verdict.result == "cannot tell":
        said = f"cannot tell whether {other} is better than {baseline}"
    return f"Verdict: {said}: {verdict.reason}. {verdict.next_step}"
