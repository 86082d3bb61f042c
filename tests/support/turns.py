"""Agents that take turns through a router, and a worker with several data-parallel ranks."""

import asyncio
import json
import random

import aiohttp
from aiohttp import web
from scripted import Scripted


def words(rng, tokens):
    return " ".join(f"{rng.randrange(1000):03}" for _ in range(tokens))


async def agent(router, number, turns, system="", turn_tokens=1500, think_s=1.0, **options):
    """Returns, for each turn after the first, whether it found the whole of the turn before."""
    rng, found, history_tokens = random.Random(number), [], 0
    messages = [{"role": "system", "content": system}]
    for _ in range(turns):
        await asyncio.sleep(think_s * rng.uniform(0.2, 1.8))
        messages.append({"role": "user", "content": f"{words(rng, turn_tokens)} Say 40 tokens."})
        answer = json.loads((await router.post({"messages": messages}, **options))[1])
        messages.append(answer["choices"][0]["message"])
        found.append(answer["usage"]["prompt_tokens_details"]["cached_tokens"] > history_tokens - 128)
        history_tokens = answer["usage"]["prompt_tokens"]
    return found[1:]


async def agents(router, count, turns, **options):
    """Returns how many later turns found their history."""
    return sum(map(sum, await asyncio.gather(*(agent(router, n, turns, **options) for n in range(count)))))


class Ranked(Scripted):
    """As vLLM does, it gives a request to the rank that a header names, or else to any."""

    def __init__(self, sims):
        super().__init__(self._relay)
        self._sims = sims
        self._rng = random.Random(0)

    def metrics_text(self):
        return "".join(
            f'vllm:num_requests_running{{engine="{rank}",model_name="m"}} {sim.running}\n'
            for rank, sim in enumerate(self._sims)
        )

    async def _relay(self, request):
        rank = int(request.headers.get("x-data-parallel-rank", self._rng.randrange(len(self._sims))))
        url = self._sims[rank].url + request.path
        async with aiohttp.request("POST", url, json=await request.json()) as reply:
            return web.json_response(await reply.json())
