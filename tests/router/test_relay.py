import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import DONE, event
from stack import chunks_of

from tailcut.core.endings import RequestError
from tailcut.core.http.client import TransportError
from tailcut.router.relay.chunks import Chunks
from tailcut.router.relay.reply import Relay

ANSWER = event("é") + event('"choices":[{ 語\n\n') + b": ping\n\n" + event("🙂", "stop")
USAGE = b'data: {"choices":[],"usage":{"prompt_tokens":5,"completion_tokens":3}}\n\n'


def relayed(pieces, wants_usage=False):
    sent = []
    relay = Relay(Chunks(1, wants_usage=wants_usage, hides_usage=True), lambda: None, sent.append)
    feed = relay.begin(200, {}, None)
    for piece in filter(None, pieces):
        feed(piece)
    relay.check_end()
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


@given(st.lists(st.integers(0, 2000)), st.sampled_from([(",", ":"), (", ", ": ")]), st.booleans())
def test_running_usage_is_taken_out_however_it_is_spelled_or_split(cuts, separators, is_first):
    def stream(with_usage):
        usage = {"usage": {"completion_tokens": 1, "details": {"reasoning_tokens": 0}}} if with_usage else {}
        for text, finish in [("a", None), (',"usage":{}', None), ("usage", None), ("b", "stop")]:
            chunk = {
                "id": "c",
                "choices": [{"index": 0, "delta": {"content": text}, "finish_reason": finish}],
            }
            yield usage | chunk if is_first else chunk | usage

    data = b"".join(b"data: %b\n\n" % json.dumps(c, separators=separators).encode() for c in stream(True))
    ends = sorted([*cuts, *(found.end() for found in re.finditer(b"\n\n", data))])
    pieces = [data[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]
    assert chunks_of(relayed([*pieces, DONE])[0]) == list(stream(False))
