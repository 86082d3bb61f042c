"""Traffic through a real router to simulated workers, with one cause of delay planted in it, or none."""

import asyncio
import contextlib
import itertools
import json
import random

from stack import CHAT, bearer, chat
from turns import agents, words

from tailcut.workers.sim.engine import Faults

USUAL = chat("Say 60 tokens.", stream=True)


_names = itertools.count()


def document(tokens, answer_tokens, **fields):
    """It shares no prefix with any other."""
    return chat(f"{next(_names)} {'sea ' * tokens}Say {answer_tokens} tokens.", **{"stream": True} | fields)


async def traffic(router, seconds=6, rate=30, special=None, every=40):
    """Poisson arrivals. With `special`, every so many requests it is called instead."""
    rng, count = random.Random(0), 0
    async with asyncio.TaskGroup() as group:
        while (seconds := seconds - (gap := rng.expovariate(rate))) > 0:
            await asyncio.sleep(gap)
            count += 1
            group.create_task(special() if special and count % every == 0 else router.post(USUAL))


async def fleet(stack, slots=32, faults=(None, None), speeds=(200, 200)):
    workers = [
        await stack.sim(slots, speed, faults=fault) for speed, fault in zip(speeds, faults, strict=True)
    ]
    return await stack.router({"medium": workers}, slots=slots, files={"request_log": stack.log})


async def healthy(stack):
    await traffic(await fleet(stack))


async def headroom(stack):
    router = await fleet(stack, slots=6)

    async def burst():
        await asyncio.gather(*(router.post(USUAL) for _ in range(40)))

    await traffic(router, special=burst, every=100)


async def batching_window(stack):
    router = await fleet(stack, faults=[Faults(batch_window_s=0.8)] * 2)
    await traffic(router, 3, 60)
    for _ in range(5):
        await router.post(USUAL)


async def a_slow_link(stack):
    pools = [{"name": role, "role": role} for role in ("prefill", "decode")]
    workers = {
        pool["name"]: await stack.sim(32, 200, hands_off=True, linkGigabytesPerSecond=1) for pool in pools
    }
    always = {"policy": "llm-d-pd", "pdThresholdTokens": 0}
    router = await stack.router(
        workers, slots=32, pools=pools, router=always, files={"request_log": stack.log}
    )
    await traffic(router, special=lambda: router.post(document(7500, 60)))


async def cold_start(stack):
    await traffic(await fleet(stack, faults=[Faults(cold_s=2)] * 2), 7)


async def long_answers(stack):
    router, essay = await fleet(stack), chat("Write a detailed essay of 600 words.", stream=True)
    await traffic(router, special=lambda: router.post(essay))


async def large_prompts(stack):
    router = await stack.router(
        {"short": await stack.sim(32, None), "long": await stack.sim(32, None)},
        slots=32,
        files={"request_log": stack.log},
    )
    for _ in range(3):
        await asyncio.gather(*(router.post(chat("Say 9 tokens.", stream=True)) for _ in range(20)))
        for _ in range(30):
            await router.post(chat("Say 9 tokens.", stream=True))
        await router.post(document(37_000, 9))


async def periodic_pauses(stack):
    await traffic(await fleet(stack, faults=[Faults(pause_s=0.6, pause_every_s=2)] * 2), 11)


async def one_slow_replica(stack):
    await traffic(await fleet(stack, speeds=(200, 50)))


async def slow_clients(stack):
    router = await fleet(stack)

    async def trickle():
        yield b" "
        await asyncio.sleep(1)
        yield json.dumps(USUAL).encode()

    async def slow():
        async with router.http.post(CHAT, data=trickle()) as reply:
            await reply.read()

    await traffic(router, special=slow, every=20)


async def prefill_stalls(stack):
    worker = await stack.sim(64, None, batch_tokens=65_536)
    router = await stack.router({"medium": worker}, slots=64, files={"request_log": stack.log})
    await traffic(
        router,
        7,
        special=lambda: router.post(document(37_000, 1)),
        every=90,
    )


async def mispredictions(stack):
    workers = {pool: await stack.sim(32, 200) for pool in ("short", "long")}
    router = await stack.router(workers, slots=32, files={"request_log": stack.log})
    fooled = chat("Answer yes or no: is the sky blue?", stream=True, min_tokens=700)
    await traffic(router, special=lambda: router.post(fooled))


async def evictions(stack):
    workers = [await stack.sim(32, None, kvTokens=120_000) for _ in range(2)]
    router = await stack.router({"medium": workers}, slots=32, files={"request_log": stack.log})
    await agents(router, 20, 6, turn_tokens=8000, think_s=20)


async def one_freeze(stack):
    worker = await stack.sim(256, 200)
    router = await stack.router({"medium": worker}, slots=256, files={"request_log": stack.log})
    asyncio.get_running_loop().call_later(3, worker.engine.stand_still, 2)
    await traffic(router)


async def a_burst_at_the_start(stack):
    router = await fleet(stack, slots=4)
    await asyncio.gather(*(router.post(USUAL) for _ in range(110)))


async def clients_that_give_up(stack):
    router = await fleet(stack, slots=6)

    async def impatient():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(router.post(USUAL), 0.5)

    async def burst():
        await asyncio.gather(*(impatient() for _ in range(60)))

    await traffic(router, special=burst, every=100)


async def over_its_quota(stack):
    keys = stack.log.with_name("keys.yaml")
    keys.write_text("keys: [{key: secret-of-web, tenant: web, requestsPerMinute: 120}]")
    files = {"request_log": stack.log, "keys": keys}
    router = await stack.router({"medium": await stack.sim(32, 200)}, slots=32, files=files)
    await traffic(router, special=lambda: router.post(USUAL, headers=bearer("web")), every=1)


async def mixed(router, rate, seconds=15, **fields):
    """Prompts and answers that each range over two orders of magnitude."""
    rng = random.Random(1)

    def request():
        sizes = min(12_000, rng.lognormvariate(6, 1.3)), min(500, 2 + rng.lognormvariate(3.8, 1))
        return router.post(document(*map(int, sizes), **fields))

    await traffic(router, seconds, rate, special=request, every=1)


async def mixed_sizes(stack, **fields):
    workers = [await stack.sim(256, None) for _ in range(3)]
    await mixed(
        await stack.router({"medium": workers}, slots=256, files={"request_log": stack.log}), 25, **fields
    )


async def unstreamed(stack):
    await mixed_sizes(stack, stream=False)


async def pools_that_differ(stack):
    pools = [{"name": role, "role": role} for role in ("prefill", "decode")]
    workers = {
        "prefill": [await stack.sim(256, None, hands_off=True) for _ in range(2)],
        "decode": await stack.sim(256, 450, hands_off=True),
    }
    await mixed(await stack.router(workers, slots=256, pools=pools, files={"request_log": stack.log}), 25)


async def overload(stack, policy="tailcut"):
    workers = [await stack.sim(256, None, kvTokens=60_000) for _ in range(2)]
    files = {"request_log": stack.log}
    await mixed(
        await stack.router({"medium": workers}, slots=256, router={"policy": policy}, files=files), 130, 8
    )


async def agents_with_room(stack):
    workers = [await stack.sim(32, None) for _ in range(3)]
    router = await stack.router({"medium": workers}, slots=32, files={"request_log": stack.log})
    await agents(router, 18, 6, system=words(random.Random(0), 4000), think_s=3)
