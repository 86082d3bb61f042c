import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import DONE, event

from tailcut.core.endings import RequestError
from tailcut.core.http.client import TransportError
from tailcut.router.relay.reply import Relay

ANSWER = event("é") + event('"choices":[{ 語\n\n') + b": ping\n\n" + event("🙂", "stop")
USAGE = b'data: {"choices":[],"usage":{"prompt_tokens":5,"completion_tokens":3}}\n\n'


def relayed(pieces, wants_usage=False):
    sent = []
    relay = Relay(stream=True, wants_usage=wants_usage, opened=lambda: None, write=sent.append)
    feed = relay.begin(200, {}, None)
    for piece in filter(None, pieces):
        feed(piece)
    relay.result()
    return b"".join(sent), relay.summary().output_tokens


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_a_split_at_any_byte_gives_the_same_stream(newline):
    stream = (ANSWER + USAGE + DONE).replace(b"\n", newline)
    for at in range(len(stream)):
        assert relayed([stream[:at], stream[at:]]) == (ANSWER + DONE, 3)


@given(st.lists(st.integers(0, len(ANSWER + USAGE + DONE))))
def test_many_splits_give_the_same_stream(cuts):
    stream, cuts = ANSWER + USAGE + DONE, sorted(cuts)
    pieces = [stream[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert relayed(pieces, wants_usage=True) == (stream, 3)


def test_a_stream_that_just_ends_is_not_taken_for_whole():
    with pytest.raises(TransportError, match="ended before"):
        relayed([event("a"), event("b")])


def test_an_error_event_ends_the_answer_with_that_error():
    with pytest.raises(RequestError, match="out of memory"):
        relayed([event("a"), b'data: {"error":{"message":"out of memory","code":500}}\n\n', DONE])
