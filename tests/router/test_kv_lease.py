"""How long a second leg that has not yet answered is trusted, on a clock that the test sets."""

from types import SimpleNamespace

import pytest

from tailcut.core.handoff import LEASE_S
from tailcut.router.fleet import watchdog, workers
from tailcut.router.fleet.kvlease import KvLease
from tailcut.router.relay.reply import Relay

IDLE = "\nvllm:num_requests_running 1\nvllm:num_requests_waiting 0\nvllm:generation_tokens_total 1\n"
AT_WORK = IDLE.replace("total 1", "total SECOND")
AWAITS_A_TRANSFER = AT_WORK.replace("waiting 0", "waiting 1") + (
    'vllm:num_requests_waiting_by_reason{reason="capacity"} 0\n'
)


class SecondLeg:
    """It was sent at second 0, as its lease began."""

    def __init__(self):
        self.now, self.metrics = 0, ""
        self.consumer = workers.Worker(address=None, origin=self)
        self.watchdog = watchdog.Watchdog(SimpleNamespace(known={"url": self.consumer}), stall_s=1000)
        self.lease = KvLease(0)

    def monotonic(self):
        return self.now

    async def fetch(self, path):
        return SimpleNamespace(body=self.metrics.replace("SECOND", str(self.now)).encode())

    async def reads(self, seconds, metrics=AT_WORK):
        self.metrics = metrics
        for self.now in seconds:
            await self.consumer.measure()
            self.watchdog.check(self.now, ())

    def is_trusted_at(self, second):
        return not self.lease.may_be_over(second)


@pytest.fixture
def leg(monkeypatch):
    leg = SecondLeg()
    monkeypatch.setattr(workers, "time", leg)
    monkeypatch.setattr(watchdog, "time", leg)
    relay = Relay(None, lambda: None, lambda _: None)
    ticket = SimpleNamespace(prompt_tokens=1, max_tokens=10)
    leg.watchdog.watch("url", watchdog.Watch(relay, ticket, lambda: None, 0, leg.lease))
    return leg


@pytest.mark.parametrize("every_s", [1, 6])
async def test_it_is_trusted_for_as_long_as_its_consumer_is_seen_at_work(leg, every_s):
    await leg.reads(range(0, 97, every_s))
    assert leg.is_trusted_at(96 + every_s)


async def test_a_consumer_that_answers_probes_but_does_no_work_renews_nothing(leg):
    await leg.reads(range(40), IDLE)
    assert not leg.is_trusted_at(LEASE_S)


async def test_work_after_the_lease_may_have_ended_restores_no_trust(leg):
    await leg.reads([*range(5), *range(35, 60)])
    assert not leg.is_trusted_at(60)


async def test_work_that_a_router_sees_on_waking_may_have_been_done_long_before(leg):
    await leg.reads([*range(5), 24])
    assert not leg.is_trusted_at(LEASE_S)


async def test_a_stalled_transfer_is_not_renewed_by_other_work_or_by_a_reply_with_no_metrics(leg):
    await leg.reads(range(10), AWAITS_A_TRANSFER)
    await leg.reads([10], "Service Unavailable")
    await leg.reads(range(11, 40), AWAITS_A_TRANSFER)
    assert not leg.is_trusted_at(LEASE_S)
