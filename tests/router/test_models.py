"""Adapters, and several models behind one address."""

import asyncio
import json

import pytest
import yaml
from cluster import manifest
from commands import ANY_PORTS, serving, tailcut
from lineups import Hosting, ask, revision
from stack import CHAT, ENDLESS, SHORT, chat, config_of, until

from tailcut.client import Client
from tailcut.router.fleet import workers
from tailcut.router.fleet.workers import Address
from tailcut.router.wiring.bymodel import ByModel
from tailcut.router.wiring.hosted import Belongings

SQL = {"name": "sql", "source": "team/sql"}


@pytest.fixture(autouse=True)
def quick_probes(monkeypatch):
    monkeypatch.setattr(workers, "PROBE_EVERY_S", 0.05)


async def listed(router, **options):
    return [card["id"] for card in (await (await router.http.get("/v1/models", **options)).json())["data"]]


def worker_of_last(router):
    return json.loads(router.whole.recorder.log.recent[-1])["worker"]


async def routing(stack, *sims):
    hosting = Hosting()
    by_model = ByModel(hosting.whole, config_of(model="*"), Belongings(), [])
    await by_model.start([Address(sim.url, "short") for sim in sims[:2]])
    return await stack.serve(hosting.whole), by_model


async def test_adapters_come_and_go_in_running_engines_and_a_bad_one_costs_nothing_else(stack):
    hosting, pools = Hosting(), [{"name": "short", "upToTokens": 64, "model": "small"}, {"name": "long"}]
    await hosting.line_up(revision("m", pools=pools))
    await hosting.workers(m=(own := await stack.sim()), small=await stack.sim(model="small"))
    router = await stack.serve(hosting.whole)
    await hosting.line_up(revision("m", pools=pools, adapters=[SQL, {"name": "bad", "source": "/no/such"}]))
    assert ((await ask(router, "sql"))[:2], worker_of_last(router)) == ((200, "sql"), own.url)
    status, said, _ = await ask(router, "bad")
    assert (status, "No adapter found for /no/such" in said) == (503, True)
    assert (await ask(router, "m"))[:2] == (200, "small")
    await hosting.line_up(revision("m", pools=pools))
    assert (await ask(router, "sql"))[0] == 404
    await until(lambda: list(router.parts.workers.known[own.url].offer.cards) == ["m"])


async def test_an_adapter_on_one_worker_or_loaded_later_is_followed(stack):
    sims = [await stack.sim() for _ in range(2)]
    router, _ = await routing(stack, *sims)
    assert (await ask(router, "sql"))[0] == 404
    await sims[1].load("sql")
    await until(lambda: "sql" in router.models)
    answers = await asyncio.gather(*(ask(router, "sql", f"{n}: {SHORT}") for n in range(8)))
    assert {answer[:2] for answer in answers} == {(200, "sql")}
    assert {json.loads(line)["attempts"] for line in list(router.whole.recorder.log.recent)[1:]} == {1}
    await sims[1].load("sql", "unload")
    await until(lambda: "sql" not in router.models)


async def test_an_adapters_requests_stay_with_the_replica_that_has_it_in_use(stack):
    sims = [await stack.sim() for _ in range(2)]
    for sim in sims:
        await sim.load("sql")
    router, _ = await routing(stack, *sims)
    await router.http.post(CHAT, json=chat(ENDLESS, model="sql", stream=True))
    busy = next(sim.url for sim in sims if sim.running)
    used = []
    for model in ("sql", "m"):
        await ask(router, model)
        used.append(worker_of_last(router) == busy)
    assert used == [True, False]


async def test_route_serves_each_workers_model_under_its_own_name_also_one_that_comes_later(stack):
    sims = [await stack.sim(model=name) for name in "abc"]
    router, by_model = await routing(stack, *sims)
    assert [(await ask(router, name))[:2] for name in "ab"] == [(200, "a"), (200, "b")]
    assert (await ask(router))[:2] == (400, "model is required; this serves a, b")
    by_model.update([Address(sim.url, "short") for sim in sims[1:]])
    await until(lambda: list(router.models) == ["b", "c"])
    assert [(await ask(router, name))[0] for name in "abc"] == [404, 200, 200]
    assert 'inference_service="c"' in await router.admin("/metrics")


async def test_one_models_overload_leaves_another_alone_the_older_keeps_a_name_and_a_key_is_limited(
    stack, tmp_path
):
    (keys := tmp_path / "keys").write_text(
        "keys: [{key: for-all-1, tenant: a}, {key: for-two-1, tenant: b, models: [two]}]"
    )
    hosting = Hosting(keys=[keys])
    await hosting.line_up(revision("m", servedNames=["one", "both"], router={"maxQueue": 0}), service="one")
    await hosting.line_up(second := revision("n", servedNames=["two", "both"]), service="two")
    await hosting.workers("one", m=await stack.sim())
    await hosting.workers("two", n=await stack.sim(model="n"))
    router = await stack.serve(hosting.whole)
    anyone, limited = ({"x-api-key": key} for key in ("for-all-1", "for-two-1"))
    for _ in range(2):
        await router.http.post(
            "/v1/completions",
            json={"model": "one", "prompt": ENDLESS, "max_tokens": 90000, "stream": True},
            headers=anyone,
        )
    assert [(await ask(router, name, headers=anyone))[0] for name in ("one", "both", "two")] == [
        429,
        429,
        200,
    ]
    assert (await listed(router, headers=anyone), await listed(router, headers=limited)) == (
        ["one", "both", "two"],
        ["two"],
    )
    assert (await ask(router, "one", headers=limited))[:2] == (
        403,
        "this key may not call 'one'; this serves two",
    )
    assert await ask(router, headers=limited) == (200, "two", second.name)


def test_up_takes_a_file_with_several_services_and_refuses_a_name_that_two_claim(tmp_path):
    pools = [{"name": "all", "minReplicas": 1}]
    services = [manifest("a", servedNames=["one"], adapters=[SQL], pools=pools), manifest("b", pools=pools)]
    (path := tmp_path / "both.yaml").write_text(yaml.safe_dump_all(services))
    with serving("up", "-f", path, *ANY_PORTS) as up, Client(f"127.0.0.1:{up.ports[1]}") as client:
        replies = [client.complete(SHORT, model=name) for name in ("one", "sql", "simulated")]
    assert [reply.model for reply in replies] == ["one", "sql", "simulated"]
    path.write_text(yaml.safe_dump_all([services[1], manifest("c")]))
    assert "b and c both serve 'simulated'" in tailcut("up", "-f", path).stderr
