"""Bodies that a client has compressed."""

import asyncio
import gzip
import io
import zlib

from tailcut.core.endings import Ending, RequestError
from tailcut.core.http.server import Request

_PIECE_BYTES = 256 << 10
"""Other streams are served between two pieces."""


async def decompress(request: Request) -> None:
    """Replaces the body with what it holds, which counts against the same limits as a plain body."""
    encoding = request.headers.get(b"content-encoding", b"").strip().lower().decode("latin-1")
    if encoding in ("", "identity"):
        return
    if encoding not in ("gzip", "x-gzip"):
        message = f"content-encoding {encoding[:40]!r} is not supported: send gzip, or a plain body"
        raise RequestError(Ending.INVALID, message, status=415)
    with gzip.GzipFile(fileobj=io.BytesIO(request.take_body())) as file:
        try:
            while piece := file.read(_PIECE_BYTES):
                request.add_to_body(piece)
                await asyncio.sleep(0)
        except (OSError, EOFError, zlib.error) as error:
            raise RequestError(Ending.INVALID, f"the body is not valid gzip: {error}") from None
