"""The request log: one JSON line for each request, with no prompt and no answer."""

import logging
import time
from pathlib import Path

import msgspec

from tailcut.core.errors import InputError
from tailcut.router.exchange import Exchange

FORMAT_VERSION = 1

log = logging.getLogger(__name__)


class RequestLog:
    def __init__(self, path: Path) -> None:
        try:
            self._file = path.open("ab", buffering=0)
        except OSError as error:
            raise InputError(f"cannot write the request log {path}: {error.strerror}") from None
        self._failing = False

    def write(self, exchange: Exchange) -> None:
        usage, choices, prediction = exchange.summary.usage, exchange.summary.choices, exchange.prediction
        row = {
            "version": FORMAT_VERSION,
            "timestamp": round(time.time() - time.monotonic() + exchange.received_at, 6),
            "id": exchange.id,
            "api": exchange.api,
            "ending": exchange.ending.label,
            "home": exchange.home or None,
            "pool": exchange.pool or None,
            "worker": exchange.worker or None,
            "predicted_tokens": prediction and prediction.tokens,
            "predicted_p90": prediction and prediction.p90,
            "prompt_tokens": usage and usage.prompt_tokens,
            "output_tokens": exchange.output_tokens,
            "finish_reason": choices[-1].finish_reason if choices else None,
            "timings_ms": exchange.timings_ms(),
        }
        try:
            self._file.write(msgspec.json.encode(row) + b"\n")
            self._failing = False
        except OSError as error:  # a full disk must not fail requests
            if not self._failing:
                log.error("cannot write the request log: %s", error.strerror)
            self._failing = True

    def close(self) -> None:
        self._file.close()
