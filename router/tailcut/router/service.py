"""The state that a router's requests share."""

import os
import time
from collections import Counter

from tailcut.core.endings import Ending, RequestError
from tailcut.core.routing import RouterConfig
from tailcut.core.spec import seconds
from tailcut.core.stats import ReplicaStats, RouterStats
from tailcut.router.admit import Admitted
from tailcut.router.dispatcher import Dispatcher
from tailcut.router.exchange import Exchange
from tailcut.router.largebody import Admitter
from tailcut.router.ledger import Ledger
from tailcut.router.predict.model import Predictor
from tailcut.router.requestlog import RequestLog
from tailcut.router.scheduler import Scheduler
from tailcut.router.workers import Workers


class Service:
    def __init__(self, config: RouterConfig, predictor: Predictor, log: RequestLog | None = None) -> None:
        self.config = config
        self.predictor = predictor
        self.queue_timeout_s = seconds(config.routing.queue_timeout)
        self.zone = ""
        self.starting = False
        self.scheduler = Scheduler(config)
        self.dispatcher = Dispatcher(self.scheduler)
        self.ledger = Ledger([pool.name for pool in config.pools])
        self.workers = Workers(config, self.dispatcher)
        self.endings: Counter[tuple[str, str]] = Counter()
        """By home pool and ending."""
        self._admitter = Admitter()
        self._log = log
        self._identity = os.urandom(8).hex()

    @property
    def ready(self) -> bool:
        return bool(self.workers.models) and not self.starting

    async def admit(self, body: list[bytes], *, chat: bool) -> tuple[Admitted, list[bytes]]:
        request, body = await self._admitter.admit(body, chat=chat)
        if request.model and self.workers.models and request.model not in self.workers.models:
            served = ", ".join(self.workers.models)
            raise RequestError(
                Ending.NOT_FOUND, f"no model {request.model[:200]!r} here; this serves {served}"
            )
        return request, body

    def ended(self, exchange: Exchange) -> None:
        self.endings[exchange.home, exchange.ending.label] += 1
        if self._log:
            self._log.write(exchange)

    def stats(self) -> RouterStats:
        now = time.monotonic()
        replicas = []
        for url, worker in self.workers.known.items():
            pool, live = self.config.pools[worker.pool], self.scheduler.replicas.get(url)
            in_flight, kv_tokens = (live.in_flight, live.kv_tokens) if live else (0, None)
            replicas.append(ReplicaStats(url, pool.name, pool.slots, in_flight, live is not None, kv_tokens))
        return RouterStats(self._identity, now, self.ledger.snapshot(now), replicas)

    async def close(self) -> None:
        self.workers.close()
        await self._admitter.close()
        if self._log:
            self._log.close()
