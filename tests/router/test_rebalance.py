import asyncio

from stack import SHORT, chat, chunks_of, is_whole, text_of, until


async def test_an_answer_that_outruns_its_prediction_goes_on_whole_in_the_long_pool(stack):
    short, long = await stack.sim(1, speed=400), await stack.sim(1, speed=400)
    router = await stack.router({"short": short, "long": long}, slots=1, router={"rebalance": True})
    await router.post(chat("Say 50 tokens."))  # from which the router learns the pace
    blocker = await router.hold()
    outrunning = await router.http.post(
        "/v1/chat/completions",
        json=chat(SHORT, stream=True, min_tokens=1200, stream_options={"include_usage": True}),
    )
    reading = asyncio.create_task(outrunning.read())
    reply, _ = await router.post(chat(SHORT))
    assert (reply.headers["x-tailcut-pool"], reading.done()) == ("short", False)
    blocker.close()
    chunks = chunks_of(await reading)
    assert is_whole(text_of(chunks), 1200)
    assert (len({chunk["id"] for chunk in chunks}), chunks[-1]["usage"]["completion_tokens"]) == (1, 1200)
    await until(lambda: router.idle)
