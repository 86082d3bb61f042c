"""Input past a limit, or of any shape at all, gets a refusal that names the cause, and never a 500."""

import asyncio
import contextlib
import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import DONE, event
from stack import SHORT, chat

from tailcut.core.endings import RequestError
from tailcut.core.http import server
from tailcut.core.http.client import TransportError
from tailcut.core.http.listener import Server
from tailcut.router.admit import bodies
from tailcut.router.admit.body import admit
from tailcut.router.admit.routes import COMPLETIONS, MESSAGES, ROUTES
from tailcut.router.predict.features import extract
from tailcut.router.relay.chunks import Chunks
from tailcut.router.relay.reply import Relay
from tailcut.router.relay.seam import Seam
from tailcut.router.relay.transcript import Transcript

NAMES = """messages prompt input system instructions role content text type tools function name tool_calls n
stream stream_options max_tokens max_output_tokens priority model stop response_format choices delta usage
finish_reason completion_tokens prompt_tokens error code id"""
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.just("user"),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES.split()), inner, max_size=4)
    ),
)
FIELDS = st.dictionaries(st.sampled_from(NAMES.split()), ANY_JSON, max_size=3)
POST = b"POST /x HTTP/1.1\r\ncontent-length: 5\r\n\r\nhello"
CHUNKED = b"POST /x HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n"


def nested(depth):
    return b'{"messages":[{"role":"user","content":"hi"}],"x":%b%b}' % (b"[" * depth, b"]" * depth)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (nested(200), "limit of 128"),
        (nested(100_000), "limit of 128"),
        ({"messages": [{"role": "user", "content": ""}] * 20_001}, "limit of 20000"),
        (
            {"messages": [{"role": "user", "content": [{"content": [{"type": "image"}] * 3000}]}] * 2},
            "limit of 4096",
        ),
        (chat(SHORT, max_tokens=1 << 30), "to 16777216"),
        (b'{"messages":[{"role":"user","content":"\xff"}]}', "not valid JSON"),
    ],
    ids=range(6),
)
async def test_a_body_past_a_limit_is_refused_by_name(stack, body, named):
    reply, said = await (await stack.three_pools()).post(body)
    assert (reply.status, named in json.loads(said)["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("owner", "limit", "named"),
    [(server, "MAX_CONNECTIONS", b"connections"), (bodies, "MAX_BYTES", b"bodies")],
)
async def test_connections_and_bodies_in_progress_are_limited(stack, monkeypatch, owner, limit, named):
    router = await stack.three_pools()
    monkeypatch.setattr(owner, limit, 0)
    reply, body = await router.post(chat(SHORT * 3000))
    assert (reply.status, named in body) == (429, True)
    monkeypatch.undo()
    assert (await router.post(chat(SHORT)))[0].status == 200


@settings(max_examples=600)
@given(st.sampled_from(list(ROUTES.values())), FIELDS, FIELDS)
def test_any_json_is_admitted_or_refused_as_invalid(route, fields, of_message):
    asked = {
        "messages": [{"role": "user", "content": "hi"} | of_message],
        "prompt": "hi",
        "input": [of_message],
    }
    try:
        admitted, body = admit(json.dumps(asked | fields).encode(), route)
    except RequestError as error:
        assert error.status == 400  # noqa: PT017
    else:
        assert (len(extract(admitted.prompt).terms) > 0, type(json.loads(body))) == (True, dict)


@settings(max_examples=400)
@given(
    st.lists(
        st.binary(max_size=8)
        | FIELDS.map(lambda f: b"data: %b\n\n" % json.dumps(f).encode())
        | st.just(event("a"))
    ),
    st.booleans(),
)
def test_any_stream_is_relayed_in_whole_events_or_fails_as_the_workers_fault(pieces, continues):
    sent, keep = [], Transcript(chat=True, max_tokens=None)
    keep.raw.append(event("first", tokens=1))
    keep.fold()
    chunks = Chunks(1, wants_usage=True, hides_usage=True, seam=Seam(keep) if continues else None)
    relay = Relay(chunks, lambda: None, sent.append, keep)
    feed = relay.begin(200, {}, None)
    with contextlib.suppress(TransportError, RequestError):
        for piece in filter(None, [*pieces, DONE]):
            feed(piece)
        relay.result()
    relay.summary()
    keep.can_continue()
    assert all(data.endswith(b"\n\n") for data in sent)


async def fed(pieces):
    """What the server answers to these reads, when it echoes each body."""

    async def echo(request, client):
        client.send(200, b"", b"".join(request.body))

    def vet(request):
        request.charge = charged.append

    charged = []
    owner, sent = Server(echo, vet), []
    transport = mock.Mock(write=sent.append, is_closing=lambda: False, get_extra_info=lambda _: None)
    connection = server.Connection(owner)
    connection.connection_made(transport)
    for piece in filter(None, pieces):
        connection.data_received(piece)
        await asyncio.sleep(0)
    connection.connection_lost(None)
    assert sum(charged) == 0
    return b"".join(sent)


@given(st.lists(st.integers(0, len(POST + CHUNKED))))
def test_requests_split_anywhere_get_the_same_answers(cuts):
    cuts = sorted(cuts)
    pieces = [(POST + CHUNKED)[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    assert asyncio.run(fed(pieces)) == b"HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nhello" * 2


@settings(max_examples=500)
@given(
    st.sampled_from([POST, CHUNKED]),
    st.integers(0, 80),
    st.integers(0, 3),
    st.binary(max_size=6) | st.just(b"\r\nupgrade: h2c\r\nconnection: upgrade"),
)
def test_damaged_http_gets_an_answer_below_500_or_none(request_bytes, at, dropped, junk):
    answer = asyncio.run(fed([request_bytes[:at], junk, request_bytes[at + dropped :]]))
    assert answer[:10] in (b"", b"HTTP/1.1 2", b"HTTP/1.1 4")


async def test_a_client_that_sends_requests_and_reads_nothing_gets_no_more_answers():
    owner, sent = Server(mock.AsyncMock()), []
    connection = server.Connection(owner)
    connection.connection_made(
        mock.Mock(write=sent.append, is_closing=lambda: False, get_extra_info=lambda _: None)
    )
    connection.pause_writing()
    connection.data_received(POST * 3)
    await asyncio.sleep(0)
    assert owner.handler.await_count == 0
    connection.resume_writing()
    await connection.task
    assert owner.handler.await_count == 3


def test_a_tools_result_counts_as_its_text_and_only_chat_obeys_max_completion_tokens():
    asked = chat(
        [{"type": "tool_result", "content": "word " * 8000}],
        prompt="Hi",
        max_tokens=99,
        max_completion_tokens=5,
    )
    prompts = [admit(json.dumps(asked).encode(), route)[0].prompt for route in (MESSAGES, COMPLETIONS)]
    assert (prompts[0].tokens > 9000, [prompt.max_tokens for prompt in prompts]) == (True, [99, 99])
