import asyncio
import json
import re

import corpus
import pytest
from commands import tailcut
from scripted import event, hangs, streams


async def bench(url, *flags):
    result = await asyncio.to_thread(tailcut, "bench", url, "--requests", 12, "--rate", 200, "--json", *flags)
    [run] = json.loads(result.stdout)["runs"].values()
    assert result.returncode == (1 if run["failed"] else 0), result.stderr
    return run


@pytest.mark.parametrize("api", ["http", "grpc"])
async def test_it_measures_a_router_on_either_api(stack, tmp_path, api):
    router = await stack.three_pools(slots=8)
    prompts = corpus.write(tmp_path / "p", [{"prompt": f"Say {n} tokens."} for n in (2, 20, 200)])
    url = router.url if api == "http" else f"grpc://127.0.0.1:{router.ports.grpc}"
    run = await bench(url, "--prompts", prompts, "--plot", tmp_path / "p.svg")
    assert (run["requests"], run["failed"], sum(router.endings.values())) == (
        12,
        0,
        12,
    )
    assert run["long"]["total"]["p50"] >= 0.199
    assert run["all"]["queue_wait"]["p50"] is not None
    assert "shortest third" in (tmp_path / "p.svg").read_text()


async def test_it_keeps_sending_to_a_server_that_never_answers_and_counts_that_against_it(stack):
    worker = await stack.scripted(hangs)
    run = await bench(worker.url, "--timeout", 1)
    assert (len(worker.bodies), run["on_time"], run["all"]["total"]["p50"]) == (12, 0, "failed")
    assert run["errors"] == {"no end within 1 s": 12}


async def test_an_answer_that_is_cut_short_is_a_failure(stack):
    assert (await bench((await stack.scripted(streams(event("a")))).url))["failed"] == 12


async def test_it_compares_servers_side_by_side_and_says_why_requests_failed(stack, tmp_path):
    router = await stack.three_pools(slots=8)
    prompts = corpus.write(tmp_path / "p", [{"prompt": "Hi"}])
    urls = router.url, f"grpc://127.0.0.1:{router.ports.grpc}"
    flags = "--prompts", prompts, "--requests", 2, "--rate", 200, "--model", "no-such"
    said = (await asyncio.to_thread(tailcut, "bench", *urls, *flags)).stdout
    assert re.search("2 failed: HTTP 404, such as: .*no-such", said)
    assert re.search("2 failed: NOT_FOUND, such as: .*no-such", said)
    assert re.search(r"side by side.*Verdict: cannot tell .* 2 of its 2 requests failed", said, re.DOTALL)
