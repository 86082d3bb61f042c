"""A key's limits, on one router and over several."""

import asyncio
import random
from collections import Counter

import grpc
import openai
import pytest
from lineups import Hosting, revision
from stack import SHORT, bearer, chat, message, until

from tailcut.router.admit.quota import NOTHING, Books, Claim, Use

KEYS = """
keys:
  - {key: secret-of-few, tenant: few, requestsPerMinute: 10}
  - {key: secret-of-many, tenant: many, requestsPerMinute: 300}
  - {key: secret-of-web, tenant: web, tokensPerMinute: 600}
  - {key: secret-of-web-2, tenant: web, tokensPerMinute: 90000}
  - {key: secret-of-jobs, tenant: jobs, maxConcurrent: 3}
"""


@pytest.fixture
def files(tmp_path):
    (path := tmp_path / "keys.yaml").write_text(KEYS)
    return {"keys": path}


@pytest.fixture
async def router(stack, files):
    return await stack.router({"short": await stack.sim(64)}, slots=64, files=files)


async def joined(routers):
    for router in routers:
        router.parts.mesh.update(("127.0.0.1", each.ports.peer) for each in routers)
    await until(lambda: all(len(router.parts.mesh.reached) == len(routers) for router in routers))
    await until(lambda: all(router.whole.quotas.books.share == 1 for router in routers))
    return routers


@pytest.fixture
async def worker(stack):
    return await stack.sim(64)


@pytest.fixture
async def trio(stack, files, worker):
    return await joined([await stack.router({"short": worker}, slots=64, files=files, peer=0) for _ in "abc"])


async def admitted(routers, tenant):
    """How many pass, of one request to each of these at the same moment."""
    replies = await asyncio.gather(
        *(r.post(chat(SHORT, max_tokens=1), headers=bearer(tenant)) for r in routers)
    )
    statuses = Counter(reply.status for reply, _ in replies)
    assert statuses.keys() <= {200, 429}
    return statuses[200]


def used(router, tenant):
    return router.whole.quotas.books.used(
        f"{tenant} standard {600 * (tenant == 'web')}", asyncio.get_running_loop().time()
    )


async def test_a_huge_max_tokens_locks_nobody_out_and_the_charge_is_corrected(router):
    reply, _ = await router.post(chat(SHORT, max_tokens=32000), headers=bearer("web"))
    assert (reply.status, reply.headers["x-ratelimit-limit-tokens"]) == (200, "600")
    assert 550 < int(reply.headers["x-ratelimit-remaining-tokens"]) < 600
    assert (await router.post(chat(SHORT, min_tokens=700), headers=bearer("web")))[0].status == 200
    reply, _ = await router.post(chat(SHORT), headers=bearer("web"))
    assert (reply.status, reply.headers["x-ratelimit-remaining-tokens"]) == (429, "0")
    assert 5 < int(reply.headers["retry-after"]) < 20
    assert await admitted([router], "web-2") == 1


async def test_a_prediction_is_held_while_the_request_runs_and_given_back_if_unused(router):
    held = await router.hold(headers=bearer("web") | {"x-tailcut-expected-tokens": "1"})
    assert (held.status, await admitted([router], "web")) == (200, 0)
    held.close()
    await until(lambda: router.idle)
    assert await admitted([router], "web") == 1


async def test_a_prompt_that_could_never_fit_is_told_so_and_costs_nothing(router):
    reply, body = await router.post(chat("word " * 2000), headers=bearer("web"))
    assert (reply.status, "retry-after" in reply.headers, b"no wait would" in body) == (403, False, True)
    assert used(router, "web") == NOTHING


def test_a_refused_claim_fits_after_exactly_the_wait_that_it_was_told():
    books, rng, now = Books(), random.Random(0), 0.0
    for _ in range(300):
        claim = Claim("a", Use(rng.uniform(0, 20), rng.uniform(0, 60)), 0)
        if wait_s := max(books.lack(claim, now)):
            assert books.lack(claim, now + wait_s - 0.01) != NOTHING
            now += wait_s
        assert books.lack(claim, now) == NOTHING
        books.spend("a", claim.use, now)


async def test_the_openai_client_reads_the_headers_and_gets_in_with_one_retry(router):
    async with openai.AsyncOpenAI(
        base_url=f"{router.url}/v1", api_key="secret-of-many", max_retries=1
    ) as client:
        ask = client.chat.completions.with_raw_response.create
        first = await ask(model="m", **chat(SHORT))
        assert [first.headers[f"x-ratelimit-{name}-requests"] for name in ("limit", "remaining")] == [
            "300",
            "299",
        ]
        router.whole.quotas.books.spend("many standard 0", Use(61), asyncio.get_running_loop().time())
        assert (await ask(model="m", **chat(SHORT))).retries_taken == 1


async def test_grpc_has_the_same_limits_and_headers(router):
    calls = [router.grpc.Complete(message(SHORT), metadata=list(bearer("few").items())) for _ in range(11)]
    by_code = {await call.code(): dict(list(await call.trailing_metadata())) for call in calls}
    assert by_code[grpc.StatusCode.OK]["x-ratelimit-limit-requests"] == "10"
    refused = by_code[grpc.StatusCode.RESOURCE_EXHAUSTED]
    assert (refused["x-ratelimit-remaining-requests"], int(refused["retry-after"]) > 3) == ("0", True)


async def test_a_small_limit_is_exact_over_three_routers_even_in_one_burst(trio):
    assert await admitted(trio * 10, "few") == 10


async def test_a_large_limit_holds_under_uneven_traffic(trio):
    loop = asyncio.get_running_loop()
    began_at, passed = loop.time(), 0
    for _ in range(20):
        passed += await admitted([trio[2]] * 15 + [trio[1]] * 4 + trio[:1], "many")
    assert 300 <= passed <= 1.1 * 300 + 5 * (loop.time() - began_at)


async def test_max_concurrent_holds_over_all_routers_and_a_dead_routers_requests_stop_counting(trio):
    held = await asyncio.gather(*(router.hold(headers=bearer("jobs")) for router in trio[1:2] * 3 + trio * 2))
    assert Counter(reply.status for reply in held) == {200: 3, 429: 6}
    for reply in held:
        reply.close()
    await until(lambda: not used(trio[0], "jobs").running)
    held = [await trio[1].hold(headers=bearer("jobs")) for _ in range(3)]
    assert await admitted(trio[2:], "jobs") == 0
    trio[1].task.cancel()
    await until(lambda: not used(trio[0], "jobs").running)
    assert await admitted(trio[2:], "jobs") == 1


async def test_the_books_outlive_their_keeper_and_reach_a_new_router(trio, stack, files, worker):
    held = [await trio[2].hold(headers=bearer("jobs")) for _ in range(3)]
    assert await admitted(trio[:1] * 6, "few") == 6
    await until(lambda: used(trio[1], "few").requests_s)
    trio[0].task.cancel()
    await until(lambda: trio[1].whole.quotas.keeper is None)
    new = await stack.router({"short": worker}, slots=64, files=files, peer=0)
    await joined([*trio[1:], new])
    assert (await admitted([new] * 10, "few"), await admitted([new], "jobs")) == (4, 0)
    for reply in held:
        reply.close()


async def test_routers_that_lose_each_other_keep_their_shares(trio):
    for router in trio:
        router.parts.mesh.update(("127.0.0.1", each.ports.peer) for each in trio if each is not router)
        links = list(router.parts.mesh._links)
        router.parts.mesh.is_listed = lambda _: False
        for link in links:
            link.transport.abort()
    await until(lambda: all(router.whole.quotas.books.share == 1 / 3 for router in trio))
    assert [await admitted([router] * 10, "few") for router in trio] == [3, 3, 3]


async def test_a_request_that_is_cancelled_while_the_keeper_decides_holds_nothing(trio):
    quotas = trio[1].whole.quotas
    asking = asyncio.create_task(quotas.admit(Claim("jobs standard 0", Use(running=3), 3)))
    await asyncio.sleep(0)
    asking.cancel()
    await until(lambda: not quotas._questions)
    await asyncio.sleep(0)
    assert await admitted(trio[1:2], "jobs") == 1


async def test_a_limit_holds_over_services_whose_routers_meet_only_through_an_endpoint(stack, files):
    routers = {}
    for name, services in (("a", "a"), ("b", "b"), ("endpoint", "ab")):
        hosting = Hosting(keys=[files["keys"]], is_endpoints=name == "endpoint")
        for service in services:
            await hosting.line_up(revision(service), service=service)
            await hosting.workers(service, **{service: await stack.sim(model=service)})
        routers[name] = await stack.serve(hosting.whole, peer=0), hosting
    (endpoint, front), a, b = routers.pop("endpoint"), routers["a"][0], routers["b"][0]
    for service, (router, hosting) in routers.items():
        front.hosted[service].set_peers([("127.0.0.1", router.ports.peer)])
        hosting.hosted[service].set_peers([("127.0.0.1", endpoint.ports.peer)])
    await until(lambda: a.whole.quotas.keeper and b.whole.quotas.keeper)
    await until(lambda: endpoint.whole.quotas._others == 2)
    assert await admitted([a, b] * 10, "few") == 10
