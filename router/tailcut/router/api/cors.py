"""Lets the pages of some origins call from a browser."""

from collections.abc import Collection

from tailcut.core.http.server import Request

_EXPOSED = (
    b"x-request-id, x-tailcut-pool, x-tailcut-tier, x-tailcut-revision, x-tailcut-predicted-tokens, "
    b"server-timing, retry-after, x-should-retry, x-ratelimit-limit-requests, "
    b"x-ratelimit-remaining-requests, x-ratelimit-reset-requests, x-ratelimit-limit-tokens, "
    b"x-ratelimit-remaining-tokens, x-ratelimit-reset-tokens"
)


class Cors:
    """With no origins, it adds nothing to any reply."""

    def __init__(self, origins: Collection[str]) -> None:
        self._origins = {origin.lower().removesuffix("/").encode() for origin in origins}

    def _allowed(self, request: Request) -> bytes | None:
        if (origin := request.headers.get(b"origin")) is None:
            return None
        return next((each for each in (b"*", origin.strip().lower()) if each in self._origins), None)

    def headers(self, request: Request) -> bytes:
        """For every reply, errors too: a page can read no other."""
        if not self._origins:
            return b""
        if (origin := self._allowed(request)) is None:
            return b"vary: origin\r\n"
        allow = b"vary: origin\r\naccess-control-allow-origin: %b\r\n" % origin
        return b"%baccess-control-expose-headers: %b\r\n" % (allow, _EXPOSED)

    def preflight(self, request: Request) -> bytes | None:
        """The further headers of the reply, if this is a browser's question from an allowed origin."""
        if request.method != b"OPTIONS" or self._allowed(request) is None:
            return None
        names = request.headers.get(b"access-control-request-headers", b"")
        return (
            b"access-control-allow-methods: GET, POST\r\naccess-control-max-age: 600\r\n"
            b"access-control-allow-headers: %b\r\n" % names
        )
