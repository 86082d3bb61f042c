import asyncio

import pytest

from tailcut.router.api import pacing


@pytest.fixture
def clock(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(pacing, "monotonic", lambda: now[0])
    return now


def streams(count):
    pacer, written = pacing.Pacer(), []
    return [pacing.PacedStream(pacer, written.append) for _ in range(count)], written


@pytest.mark.parametrize(
    ("count", "gap_s", "writes"),
    [(pacing.MANY_STREAMS, 0.005, 6), (pacing.MANY_STREAMS, 0.012, 10), (pacing.MANY_STREAMS - 1, 0.005, 10)],
    ids=["fast and busy", "slow", "quiet"],
)
async def test_only_a_fast_stream_on_a_busy_router_shares_writes_and_its_end_does_not_wait(
    clock, count, gap_s, writes
):
    [stream, *_], written = streams(count)
    for digit in b"0123456789":
        clock[0] += gap_s
        stream.write(bytes([digit]))
    stream.close()
    assert (b"".join(written), len(written)) == (b"0123456789", writes)


async def test_what_was_gathered_is_sent_though_the_stream_then_falls_silent(clock):
    [stream, *_], written = streams(pacing.MANY_STREAMS)
    for _ in range(8):
        stream.write(b"x")
    assert len(written) == 5
    await asyncio.sleep(2 * pacing.BETWEEN_WRITES_S)
    assert b"".join(written) == b"x" * 8
