"""A scheduler and its replicas, on a fake clock."""

from stack import config_of, ticket_of

from tailcut.core.target import Target
from tailcut.router.schedule.replicas.replica import Replica
from tailcut.router.schedule.scheduler import Scheduler
from tailcut.router.schedule.ticket import Answer

SHORT, MEDIUM, LONG = "short", "medium", "long"
TARGET = Target("m")
SERVES = frozenset([TARGET])


GRANTED = {}
"""The replica that each booking was given."""


def waits(booking):
    return booking not in GRANTED


class Fleet:
    prefills_last = False

    def __init__(self, *pools, slots=1, router=None, objective=None, spec=None, **replica):
        self.config, self.now = (
            config_of(slots, router=router or {}, objective=objective or {}, **spec or {}),
            0.0,
        )
        self.scheduler = Scheduler(self.config)
        self.replicas = [Replica(str(n), pool, slots, SERVES, **replica) for n, pool in enumerate(pools)]
        for each in self.replicas:
            self.scheduler.roster.add(each, 0)

    def ticket(self, predicted, prompt_tokens=10, **fields):
        return ticket_of(self.now, self.config.home(predicted).name, predicted, prompt_tokens, **fields)

    def ask(self, predicted, prompt_tokens=10, **fields):
        booking = self.scheduler.submit(self.ticket(predicted, prompt_tokens, **fields), self.now)
        self.wait(0)
        return booking

    def end(self, booking, tokens=0, cached_share=None):
        self.scheduler.finish(booking, self.now, Answer(tokens, cached_share) if tokens else None)
        return self.wait(0)

    def wait(self, seconds):
        """Returns what started. Prefills take no time, unless `prefills_last` is set."""
        self.now += seconds
        started = []
        while more := self.scheduler.dispatch(self.now):
            GRANTED.update(more)
            started += more
            for booking in () if self.prefills_last else more:
                self.scheduler.prefilled(booking, self.now)
        return started

    def order(self, running, seconds_each=0):
        served = []
        while started := self.wait(seconds_each) or self.end(running):
            served += started
            running = started[0]
        return served
