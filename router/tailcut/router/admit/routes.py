"""The worker routes that clients may reach. No other path is ever sent to a worker.

A new route is a `Route` in `ROUTES`, with a reader from `readers.py` that says where its prompt is.
"""

from dataclasses import dataclass, replace
from typing import Literal

from tailcut.router.admit import readers


@dataclass(frozen=True)
class Route:
    """One path that takes a POST."""

    path: bytes
    operation: str
    """As OpenTelemetry's GenAI conventions name it, where they do."""
    read: readers.Reader | None
    """None where the body is a form with a sound file."""
    events: Literal["chunks", "named", "plain"] | None = None
    """What its stream is made of. Only OpenAI's chunks can be counted and continued."""
    generates: bool = False
    """Its answer has a length to predict."""
    is_read_exactly: bool = False
    """Its reader finds just what the model reads. Otherwise that is a rough size."""
    may_hide_an_abort: bool = False
    """Its reply has no way to say that the engine gave the answer up."""
    takes_kv: bool = False
    """vLLM can answer it in the two legs of a hand-off."""
    takes_a_rank: bool = True
    """vLLM gives it to the data-parallel rank that a header names. Otherwise vLLM picks the rank itself."""

    @property
    def has_choices(self) -> bool:
        return self.events == "chunks"

    @property
    def needs_gpu(self) -> bool:
        return self.read is not readers.nothing


def _generating(
    path: bytes, operation: str, read: readers.Reader, events: Literal["chunks", "named"]
) -> Route:
    return Route(path, operation, read, events, generates=True, is_read_exactly=True, takes_kv=True)


def _all(operation: str, read: readers.Reader, paths: bytes) -> list[Route]:
    return [Route(path, operation, read) for path in paths.split()]


CHAT = _generating(b"/v1/chat/completions", "chat", readers.chat, "chunks")
COMPLETIONS = _generating(b"/v1/completions", "text_completion", readers.completions, "chunks")
MESSAGES = _generating(b"/v1/messages", "chat", readers.messages, "named")
RESPONSES = replace(
    _generating(b"/v1/responses", "chat", readers.responses, "named"),
    may_hide_an_abort=True,
    takes_a_rank=False,
)
COHERE_CHAT = Route(
    b"/cohere/v2/chat", "chat", readers.cohere, "plain", generates=True, may_hide_an_abort=True, takes_kv=True
)
TOKEN_IDS = Route(
    b"/inference/v1/generate", "text_completion", readers.token_ids, "plain", generates=True, takes_kv=True
)
_OTHERS = (
    RESPONSES,
    Route(b"/v1/chat/completions/batch", "chat", readers.chats, generates=True),
    COHERE_CHAT,
    TOKEN_IDS,
    Route(b"/invocations", "invoke", readers.by_shape, "plain"),
    Route(b"/v1/audio/transcriptions", "transcription", None, "plain", may_hide_an_abort=True),
    Route(b"/v1/audio/translations", "translation", None, "plain", may_hide_an_abort=True),
    Route(b"/v1/embeddings", "embeddings", readers.embeddings, is_read_exactly=True),
    *_all("embeddings", readers.texts, b"/v2/embed /pooling"),
    *_all("classify", readers.texts, b"/classify /v1/systemone"),
    *_all("score", readers.texts, b"/score /v1/score /rerank /v1/rerank /v2/rerank /generative_scoring"),
    *_all("tokenize", readers.nothing, b"/tokenize /detokenize /v1/messages/count_tokens"),
    *_all("render", readers.nothing, b"/v1/chat/completions/render /v1/chat/completions/derender"),
    *_all("render", readers.nothing, b"/v1/completions/render /v1/completions/derender"),
    *_all("render", readers.nothing, b"/v1/messages/render /v1/responses/render"),
)
ROUTES = {route.path: route for route in (CHAT, COMPLETIONS, MESSAGES, *_OTHERS)}
DESCRIBING = (b"/version", b"/tokenizer_info")
"""They take a GET, which any worker of the service's own model can answer."""
