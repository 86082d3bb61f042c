"""The state that a router's requests share."""

import asyncio
import math
import os
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tailcut.core.endings import Ending, RequestError
from tailcut.core.prompt import MAX_OUTPUT_TOKENS
from tailcut.core.routing import RouterConfig
from tailcut.core.section import seconds
from tailcut.core.stats import ReplicaStats, RouterStats
from tailcut.router.access import Access, caller_of
from tailcut.router.admit import Admitted
from tailcut.router.dispatcher import Dispatcher
from tailcut.router.largebody import Admitter
from tailcut.router.ledger import Ledger
from tailcut.router.peers.mesh import Mesh
from tailcut.router.predict.live import LivePredictor
from tailcut.router.record import Record
from tailcut.router.retry import Budget
from tailcut.router.routes import Route
from tailcut.router.scheduler import Scheduler
from tailcut.router.telemetry.metrics import Metrics
from tailcut.router.telemetry.requestlog import RequestLog
from tailcut.router.telemetry.traces import Traces
from tailcut.router.ticket import Ticket
from tailcut.router.tls import Tls
from tailcut.router.watchdog import Watchdog
from tailcut.router.workers import Workers

_UPKEEP_EVERY_S = 1.0
_CUT_BY_THE_CLIENT = (Ending.CANCELLED, Ending.DEADLINE, Ending.CLIENT_STALLED)


@dataclass(frozen=True)
class Files:
    predictor: Path | None = None
    state: Path | None = None
    keys: Path | None = None
    tls: Path | None = None
    request_log: Path | None = None
    log_features: bool = True


def _hint(record: Record) -> int | None:
    if (given := record.headers.get("x-tailcut-expected-tokens")) is None:
        return None
    if not (given.isascii() and given.isdigit() and len(given) < 9 and 0 < int(given) <= MAX_OUTPUT_TOKENS):
        raise RequestError(Ending.INVALID, "x-tailcut-expected-tokens must be a whole number above zero")
    return int(given)


class Service:
    def __init__(self, config: RouterConfig, files: Files | None = None) -> None:
        files = files or Files()
        self.config = config
        self.client_timeout_s = seconds(config.routing.client_timeout)
        self.zone = ""
        self.starting = self.leaving = False
        self.closed_at = math.inf
        """Connections that are opened after it get no answers."""
        self.access = Access(files.keys)
        self.tls = Tls(files.tls) if files.tls else None
        self.log = RequestLog(files.request_log, files.log_features)
        self.predictor = LivePredictor(config, files.predictor, files.state)
        self.scheduler = Scheduler(config)
        dispatcher = Dispatcher(self.scheduler)
        self.ledger = Ledger([pool.name for pool in config.pools])
        self.workers = Workers(config, dispatcher)
        self.mesh = Mesh(
            config, dispatcher, lambda url: self.workers.eject(url, "another router saw it fail")
        )
        self.queue = self.mesh.queue
        self.watchdog = Watchdog(self.workers, seconds(config.routing.stall_timeout), self.eject)
        self.error_budget = Budget(10)
        self.crash_budget = Budget(max(100, 4 * max(pool.slots for pool in config.pools)))
        """Large, since all of a dead worker's answers need a retry, and only take their own place."""
        self.endings: Counter[tuple[str, str]] = Counter()
        """By home pool and ending."""
        self.in_progress = 0
        self._admitter = Admitter()
        self._identity = os.urandom(8).hex()
        self.metrics, self._traces = Metrics(self), Traces()

    @property
    def ready(self) -> bool:
        return bool(self.workers.models) and not (self.starting or self.leaving)

    def began(self, record: Record) -> bytes:
        """Returns the header lines for the worker. None of the client's own is passed on, bar its trace."""
        self.in_progress += 1
        return self._traces.began(record)

    async def admit(self, body: list[bytes], route: Route) -> tuple[Admitted, list[bytes]]:
        request, body = await self._admitter.admit(body, route)
        if request.model and self.workers.models and request.model not in self.workers.models:
            served = ", ".join(self.workers.models)
            raise RequestError(
                Ending.NOT_FOUND, f"no model {request.model[:200]!r} here; this serves {served}"
            )
        return request, body

    def ticket(self, record: Record, request: Admitted) -> Ticket:
        """Predicts the answer's length, and from that its home pool and its model."""
        config, prompt, before = self.config, request.prompt, time.monotonic()
        caller = caller_of(record.headers, record.tenant) or record.client
        guess = record.prediction = self.predictor.learner.predict(prompt, caller, _hint(record))
        now = time.monotonic()
        record.predict_s, record.prompt_tokens, record.choices = now - before, prompt.tokens, prompt.choices
        # None lets the prediction choose. Embeddings and token ids mean nothing under another model.
        declined = record.headers.get("x-tailcut-exact-model", "").lower() in ("1", "true")
        model = "" if declined or not record.route.generates else None
        model = next((pool.model for pool in config.pools if pool.model == request.model), model)
        home = config.home_for(guess.tokens, prompt.tokens + (prompt.max_tokens or guess.p90), model)
        record.home, chosen = config.pools[home].name, config.pools[home].model
        if model is None and chosen and not self.workers.serves(chosen):
            chosen = ""  # the pool is still charged with the work, and so wakes
        return Ticket(
            arrival=now,
            home=home,
            predicted=guess.tokens,
            p90=guess.p90,
            prompt_tokens=prompt.tokens,
            width=prompt.choices,
            max_tokens=prompt.max_tokens or 0,
            prefix=prompt.prefix,
            zone=self.zone,
            movable=request.continuable and config.routing.rebalance and not chosen,
            tenant=record.tenant,
            model=chosen,
        )

    def eject(self, url: str, reason: str) -> None:
        self.workers.eject(url, reason)
        self.mesh.tell_leader_of(url)

    def ended(self, record: Record) -> None:
        self.in_progress -= 1
        self.endings[record.home, record.ending.label] += 1
        self.error_budget.earn()
        self.crash_budget.earn()
        guess, summary, finished = record.prediction, record.summary, record.ending is Ending.COMPLETED
        if (
            guess
            and summary.output_tokens
            and record.route.generates
            and (finished or record.ending in _CUT_BY_THE_CLIENT)
        ):
            tokens = summary.output_tokens // record.choices
            self.predictor.observe(guess, tokens, finished=finished, capped=summary.finish_reason == "length")
        timeline = record.timeline()
        self.metrics.ended(timeline)
        self._traces.ended(record, timeline)
        self.log.write(timeline, guess)

    def stats(self) -> RouterStats:
        now = time.monotonic()
        replicas = []
        for url, worker in self.workers.known.items():
            pool, live = self.config.pools[worker.pool], self.scheduler.replicas.get(url)
            in_flight, kv_tokens = self.watchdog.in_flight(url), live.kv_tokens if live else None
            replicas.append(ReplicaStats(url, pool.name, pool.slots, in_flight, live is not None, kv_tokens))
        pools, scheduled = self.ledger.snapshot(now), len(self.scheduler.queue) + len(self.scheduler.running)
        return RouterStats(self._identity, now, pools, replicas, self.predictor.stats(now), scheduled)

    async def upkeep(self) -> None:
        while True:
            await asyncio.sleep(min(_UPKEEP_EVERY_S, seconds(self.config.routing.stall_timeout) / 4 or 1))
            self.watchdog.check(time.monotonic())
            self.access.reload()
            if self.tls:
                self.tls.reload()

    async def close(self) -> None:
        self.mesh.close()
        self.watchdog.close()
        self.workers.close()
        await self._admitter.close()
        await self.predictor.save()
        self.log.close()
        await asyncio.to_thread(self.metrics.close)
        await asyncio.to_thread(self._traces.close)
