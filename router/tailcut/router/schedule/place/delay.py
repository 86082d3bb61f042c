"""What it would cost everyone to run a request on a replica: seconds of delay, each times a request's weight.

A weight is 1 / (0.5 s + the time that the request would take alone), since the same delay hurts a small
request more. The cost has three parts:

    its own weight * (prefill ahead of it + its own prefill + its steps * a step there)
    + the weights there * its prefill, which stalls every one of them
    + the weights there * the steps that they will share * what it adds to a step

That counts only the requests that are there now. A delay on a busy replica also keeps them longer for the
next arrivals to meet, so the sum is multiplied by how busy the replica is: by its step over an empty step,
and by its recent share of time in prefill. Without that, like requests pile up on a few replicas.
"""

import math
from typing import NamedTuple

from tailcut.router.schedule.booking import Booking
from tailcut.router.schedule.costs.timing import Timing
from tailcut.router.schedule.replicas.replica import Replica

_PREFILL_SHARE_GROWTH = 2.5
"""A replica that has lately spent 30% of its time on prompts costs twice as much as one that has spent
none."""
_LEAST_STEP_S = 1e-4
"""A fit may give a step no time at all, and this keeps that from being divided by."""


class Delay(NamedTuple):
    """What running one request on one replica would cost."""

    of_prompt: float
    of_answer: float
    """The weighted delay that each part causes. A hand-off pays for them on different replicas."""
    prefill_s: float
    """The time of the request's own prefill there."""
    answer_s: float
    """The time of its own answer there."""
    stall: float
    """The part of `of_prompt` that falls on the other requests there."""


def busyness(step_s: float, timing: Timing, prefill_share: float) -> float:
    """The factor by which a delay counts for more on a busy replica. It is 1 on one that has been idle."""
    return max(1.0, step_s / max(_LEAST_STEP_S, timing.step)) * math.exp(
        _PREFILL_SHARE_GROWTH * prefill_share
    )


def delay_on(replica: Replica, booking: Booking, timing: Timing, now: float) -> Delay:
    ticket = booking.ticket
    meter, tokens, others = replica.meter, booking.expected, replica.weight
    cached = replica.cached_tokens(booking)
    new_tokens = ticket.prompt_tokens - cached
    prefill_s = timing.prefill_s_of(ticket, cached)
    step_s = timing.step_s(replica.in_flight, replica.running_context)
    added_s = timing.answer * ticket.choices + timing.context * booking.context_tokens
    prefill_share = meter.prefill_share(now)

    # Prompts that come later will stretch its steps, as they have lately stretched others'.
    own_step_s = (step_s + added_s) * math.exp(prefill_share)
    wait_s = max(meter.prefill_ahead_s(now), replica.load_s(booking))
    own_prompt_s = wait_s + prefill_s + new_tokens / meter.step_tokens * own_step_s
    of_prompt = booking.weight * own_prompt_s + others * prefill_s
    # Lengths are so uncertain that what is left of an answer is about its expected length, however old it is.
    their_tokens = replica.weighted_tokens / others if others > 0 else 0.0
    shared_steps = tokens * their_tokens / (tokens + their_tokens)
    of_answer = booking.weight * tokens * own_step_s + others * shared_steps * added_s

    factor = busyness(step_s, timing, prefill_share)
    return Delay(
        of_prompt * factor, of_answer * factor, prefill_s, tokens * own_step_s, others * prefill_s * factor
    )
