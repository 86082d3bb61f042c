"""Each published rule, on a case where it differs from the others."""

from dataclasses import dataclass

import pytest
from stack import config_of, ticket_of

from tailcut.router.schedule.replicas.replica import Replica
from tailcut.router.schedule.scheduler import Scheduler


@dataclass
class Engine:
    cached: int = 0
    waiting: int = 0
    kv_used: int = 0
    running: tuple[int, ...] = ()
    prefilling: tuple[int, ...] = ()

    def cached_tokens(self, prefix):
        return self.cached if prefix else 0

    def load(self):
        return self.waiting, self.kv_used


@pytest.mark.parametrize(
    ("policy", "chosen", "other"),
    [
        ("lmetric", Engine(), Engine(cached=8000, running=(10,) * 5)),
        ("lmetric", Engine(cached=8000, running=(10,) * 3), Engine()),
        ("llm-d-sticky", Engine(cached=8000, prefilling=(90_000,)), Engine(cached=7000)),
        ("llm-d-sticky", Engine(), Engine(cached=8000, prefilling=(2_000_000,))),
        ("llm-d-sticky", Engine(), Engine(cached=7000, prefilling=(8000,))),
        ("llm-d-weighted", Engine(cached=8000, waiting=1), Engine()),
        ("llm-d-weighted", Engine(), Engine(cached=8000, waiting=1, kv_used=50_000)),
        ("dynamo", Engine(running=(10,) * 9), Engine(cached=8000, running=(9000,))),
        ("dynamo", Engine(cached=8000, running=(7000,)), Engine()),
    ],
)
@pytest.mark.parametrize("first", [True, False])
def test_where_a_prompt_of_10000_tokens_goes(policy, chosen, other, first):
    config = config_of(64, router={"policy": policy})
    scheduler = Scheduler(config)

    def ask(tokens, **fields):
        booking = scheduler.submit(ticket_of(0, "long", 1, tokens, **fields), 0)
        scheduler.dispatch(0)
        return booking

    engines = {"chosen": chosen, "other": other} if first else {"other": other, "chosen": chosen}
    for url, engine in engines.items():
        scheduler.roster.add(
            Replica(url, "long", 64, frozenset([config.target]), kv_tokens=100_000, exact=engine), 0
        )
    for url, engine in engines.items():
        avoid = tuple(engines.keys() - {url})
        for tokens in engine.running:
            scheduler.prefilled(ask(tokens, avoid=avoid), 0)
        for tokens in engine.prefilling:
            ask(tokens, avoid=avoid)
    assert scheduler.running[ask(10_000, prefix=[(1, 8000)])].name == "chosen"
