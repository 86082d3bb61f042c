"""Whether a request should run in two legs: its prompt on a prefill replica, and its answer on a decode one.

A second leg pays for its answer on the decode replica, as a whole request would (`delay.py`). It also waits
for the link and for two more steps. It is chosen where three things hold:

- That costs everyone less than leaving the answer where its prompt is.
- The request itself ends sooner. Otherwise a busy fleet would make requests queue on a slow link, only to be
  rid of them.
- It does not make a first token miss an objective that it would otherwise meet.

The decode replica is picked again when the first leg ends, and the answer may then stay where it is.
A request that has waited `maxDelay` runs whole: a fleet that far behind needs throughput, and this adds none.
The constants were chosen in the simulator, on the traffic and links of docs/performance.md.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from tailcut.core.spec.routing import RouterConfig
from tailcut.router.schedule.booking import Booking, Leg
from tailcut.router.schedule.costs.fits import Costs
from tailcut.router.schedule.costs.link import Link, Planned
from tailcut.router.schedule.place.delay import Delay, delay_on
from tailcut.router.schedule.replicas.replica import Replica

_LINK_CONGESTION = 2.5
"""Time on the link counts this many times, since a transfer also holds up those that come after it."""
_MOST_OVER_PREFILL = 10.0
"""A transfer that is not brief is not planned if it takes this many times as long as computing the prompt
there would. Predictions are rough, and a short answer that was taken for a long one would pay it all."""
_BRIEF_S = 0.05
_LASTING_QUEUE = 8.0
"""A queue that is not brief shows a full link, and the rest of it counts this many times more. Such a link
moves no more for having a queue, so only the requests that gain most should be planned for it."""
_NARROW_PREFILL = 2.0
"""A prompt takes about this many times as long on a prefill replica as on a decode replica."""
_DECODE_STALL = 1.0
"""A stall counts this much extra on a decode replica. The long answers there have small weights, but they are
the p99 of all."""
_WAITED_FOR_PREFILL = 5.0
"""A request that has waited shows a queue for the prefill replicas, which their own meters do not. They count
as dearer by this many times its wait, so that a burst of prompts spills over to the decode replicas."""


class SecondLeg(NamedTuple):
    """One place for an answer whose prompt is computed elsewhere."""

    replica: Replica
    cost: float
    wait_s: float
    """How much later its first token comes than the end of its prefill."""
    own_s: float
    """How long it takes from the end of its prefill, with the link's time weighted."""

    def beats(self, staying: Delay, restart_s: float = 0, weight: float = 0) -> bool:
        """`restart_s` is what the answer would wait for before it went on where its prompt is."""
        is_cheaper = self.cost < staying.of_answer + weight * restart_s
        return is_cheaper and self.own_s < staying.answer_s + restart_s


class Option(NamedTuple):
    """One way to start a request."""

    replica: Replica
    cost: float
    """In weighted delay, over both legs."""
    prefill_s: float
    second_leg: SecondLeg | None = None


class HandOffs:
    """Prices the ways to run a request, and tells each link of the transfers that are planned for it."""

    def __init__(self, costs: Costs, config: RouterConfig) -> None:
        self._costs = costs
        self._services_goal = config.goal
        self.decode_pools = config.decode_pools
        self._planned: dict[Booking, Link] = {}

    def first_token_within_s(self, booking: Booking) -> float:
        goal = booking.ticket.goal or self._services_goal
        return goal.within_s if goal.measure == "first_token" else math.inf

    def _second_leg_on(self, replica: Replica, booking: Booking, now: float) -> SecondLeg | None:
        timing, link, ticket = self._costs.timings[replica.pool], replica.link, booking.ticket
        delay = delay_on(replica, booking, timing, now)
        transfer_s = replica.tokens_to_receive(booking) * link.s_per_token(now)
        if booking.leg is Leg.SECOND:
            queue_s, penalty_s = link.queue_s(now), 0.0
        elif transfer_s > _BRIEF_S + _MOST_OVER_PREFILL * delay.prefill_s:
            return None
        else:
            ready_at = now + _NARROW_PREFILL * timing.prefill_s_of(ticket, booking.cached_tokens)
            queue_s = link.queue_later_s(ready_at, now)
            penalty_s = _LASTING_QUEUE * max(0.0, queue_s - _BRIEF_S)
        link_s = queue_s + transfer_s
        restart_s = replica.restart_s(timing, now)
        weighted_wait_s = _LINK_CONGESTION * link_s + penalty_s + restart_s
        cost = delay.of_answer * replica.slowness + booking.weight * weighted_wait_s
        return SecondLeg(
            replica, cost, link_s + restart_s, weighted_wait_s + delay.answer_s * replica.slowness
        )

    def _cheapest_second_leg(
        self, booking: Booking, consumers: Iterable[Replica], now: float
    ) -> SecondLeg | None:
        legs = (self._second_leg_on(each, booking, now) for each in consumers if each.has_room_for(booking))
        return min(filter(None, legs), key=lambda leg: leg.cost, default=None)

    def options(
        self, booking: Booking, candidates: list[Replica], consumers: list[Replica], now: float
    ) -> list[Option]:
        """The better way for each candidate. `consumers` are the decode replicas that may take it."""
        timings = self._costs.timings
        delays = {replica: delay_on(replica, booking, timings[replica.pool], now) for replica in candidates}
        second = self._cheapest_second_leg(booking, consumers, now) if consumers else None
        if second is None:
            return [
                Option(r, (d.of_prompt + d.of_answer) * r.slowness, d.prefill_s) for r, d in delays.items()
            ]
        waited_s = now - booking.ticket.arrival
        senders = {r for r, delay in delays.items() if r.role == "prefill" and second.beats(delay)}
        options = []
        for replica, delay in delays.items():
            of_prompt = delay.of_prompt
            if replica.role == "prefill":
                of_prompt += _WAITED_FOR_PREFILL * booking.weight * waited_s
            elif replica.role == "decode" and senders:
                of_prompt += _DECODE_STALL * delay.stall
            first_token_s = waited_s + replica.meter.prefill_ahead_s(now) + delay.prefill_s
            would_miss = first_token_s <= self.first_token_within_s(booking) < first_token_s + second.wait_s
            second_leg = second if replica in senders and not would_miss else None
            of_answer = second.cost if second_leg else delay.of_answer * replica.slowness
            options.append(
                Option(replica, of_prompt * replica.slowness + of_answer, delay.prefill_s, second_leg)
            )
        return options

    def take(self, booking: Booking, option: Option, now: float) -> None:
        """Makes the booking a first leg, if the option has two."""
        if option.second_leg is None:
            return
        consumer = option.second_leg.replica
        ready_at = now + option.replica.meter.prefill_ahead_s(now) + option.prefill_s
        tokens = consumer.tokens_to_receive(booking)
        consumer.link.planned[booking] = Planned(ready_at, tokens)
        self._planned[booking] = consumer.link
        booking.leg = Leg.FIRST

    def forget(self, booking: Booking) -> None:
        if link := self._planned.pop(booking, None):
            del link.planned[booking]

    def choose_second_leg(
        self, booking: Booking, producer: Replica, consumers: list[Replica], now: float
    ) -> Replica:
        self.forget(booking)
        if (second := self._cheapest_second_leg(booking, consumers, now)) is None:
            return producer
        timing = self._costs.timings[producer.pool]
        staying, restart_s = delay_on(producer, booking, timing, now), producer.restart_s(timing, now)
        moves = not producer.serving or second.beats(staying, restart_s, booking.weight)
        return second.replica if moves else producer
