"""How long a second leg that has not yet answered is trusted. The watchdog is told the time."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tailcut.core.handoff import LEASE_S
from tailcut.router.fleet.engine_metrics import NO_METRICS, parse_metrics
from tailcut.router.fleet.kvlease import KvLease
from tailcut.router.fleet.watchdog import Watch, Watchdog
from tailcut.router.relay.reply import Relay

AT_WORK = parse_metrics(b"vllm:num_requests_running 1\n")


class SecondLeg:
    """It was sent at second 0, as its lease began."""

    def __init__(self):
        self.start = time.monotonic()
        self.worker = SimpleNamespace()
        self.watchdog = Watchdog(SimpleNamespace(known={"consumer": self.worker}), stall_s=1000)
        self.lease = KvLease(self.start)
        relay = Relay(None, lambda: None, lambda _: None)
        ticket = SimpleNamespace(prompt_tokens=1)
        self.watchdog.watch("consumer", Watch(relay, ticket, lambda: None, self.start, self.lease))

    def sees_progress(self, seconds, metrics=AT_WORK):
        for second in seconds:
            now = self.worker.measured_at = self.worker.progress_at = self.start + second
            self.worker.metrics = metrics
            self.watchdog.check(now, ())

    def is_trusted_at(self, second):
        return not self.lease.may_be_over(self.start + second)


def test_it_is_trusted_for_as_long_as_its_consumer_is_seen_at_work():
    leg = SecondLeg()
    leg.sees_progress(range(100))
    assert leg.is_trusted_at(100)
    assert not leg.is_trusted_at(115)  # the last renewal may have been at second 94, for 20 s


def test_progress_after_the_lease_may_have_ended_restores_no_trust():
    leg = SecondLeg()
    leg.sees_progress([*range(5), *range(35, 60)])
    assert not leg.is_trusted_at(60)


def test_what_a_router_reads_on_waking_may_be_old_and_is_no_sign_of_a_renewal():
    leg = SecondLeg()
    leg.sees_progress([*range(5), 23, 24])
    assert not leg.is_trusted_at(LEASE_S)


@pytest.mark.parametrize("metrics", [NO_METRICS, replace(AT_WORK, deferred=1)], ids=["unread", "deferred"])
def test_a_transfer_that_may_have_stalled_is_not_renewed_by_other_work(metrics):
    leg = SecondLeg()
    leg.sees_progress(range(40), metrics)
    assert not leg.is_trusted_at(LEASE_S)
