"""Requests in the less usual forms that HTTP allows."""

import asyncio
import gzip
import json
import re

import pytest
from stack import CHAT, SHORT, chat

BODY = json.dumps(chat(SHORT)).encode()


def raw(body=BODY, url=CHAT, headers=""):
    return f"POST {url} HTTP/1.1\r\nhost: a\r\n{headers}content-length: {len(body)}\r\n\r\n".encode() + body


async def statuses(stack, *writes):
    """Of the replies to `writes`, the last of which must end the connection."""
    router = await stack.router({"short": await stack.sim()})
    reader, writer = await asyncio.open_connection("127.0.0.1", router.ports.http)
    for data in writes:
        writer.write(data)
        await asyncio.sleep(0.05)
    async with asyncio.timeout(10):
        replies = await reader.read()
    writer.close()
    return [int(status) for status in re.findall(rb"HTTP/1.1 (\d+) ", replies)]


LAST = "connection: close\r\n"


@pytest.mark.parametrize(
    ("encoding", "body", "status"),
    [
        ("gzip", gzip.compress(BODY), 200),
        ("GZIP", gzip.compress(BODY[:9]) + gzip.compress(BODY[9:]), 200),
        ("gzip", gzip.compress(BODY)[:-9], 400),
        ("gzip", gzip.compress(b" " * (65 << 20), 1), 413),
        ("zstd", BODY, 415),
    ],
    ids=["gzip", "two members", "cut", "over the limit", "another encoding"],
)
async def test_a_compressed_body(stack, encoding, body, status):
    assert await statuses(stack, raw(body, headers=f"{LAST}content-encoding: {encoding}\r\n")) == [status]


async def test_a_whole_url(stack):
    assert await statuses(stack, raw(url=f"http://a:8000{CHAT}?x=1", headers=LAST)) == [200]


async def test_a_request_whose_head_comes_with_the_end_of_a_large_body(stack):
    large, second = raw(json.dumps(chat(SHORT, user="x" * 100_000)).encode()), raw(headers=LAST)
    assert await statuses(stack, large + second[:40], second[40:]) == [200, 200]


async def test_a_pipelined_request_that_is_refused_is_told_so_in_its_turn(stack):
    assert await statuses(stack, raw() + b"POST / HTTP/1.1\r\ncontent-length: 99999999\r\n\r\n") == [200, 413]


async def test_a_header_that_never_ends_is_refused(stack):
    assert await statuses(stack, b"GET / HTTP/1.1\r\nx: ", *[b"y" * 30_000] * 3) == [431]
