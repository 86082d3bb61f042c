"""Predicts an answer's length, writes the request's ticket from that, and learns from what came."""

import math
import time
import zlib
from dataclasses import dataclass

from tailcut.core.endings import CUT_BY_THE_CLIENT, Ending, RequestError
from tailcut.core.prompt import MAX_OUTPUT_TOKENS, Prefix
from tailcut.core.spec.routing import RouterConfig, home_among
from tailcut.core.target import Target
from tailcut.core.tiers import FLEX
from tailcut.router.admit.access import caller_of
from tailcut.router.admit.body import Asked
from tailcut.router.admit.routes import Route
from tailcut.router.admit.targets import targets_for
from tailcut.router.fleet.workers import Workers
from tailcut.router.predict.live import LivePredictor
from tailcut.router.predict.size import Sizes
from tailcut.router.request.headers import REVISION_HEADER, ends_its_session, session_of
from tailcut.router.schedule.ticket import Ticket
from tailcut.router.telemetry.record import Record


def _hint(record: Record) -> int | None:
    if (given := record.headers.get("x-tailcut-expected-tokens")) is None:
        return None
    if not (given.isascii() and given.isdigit() and len(given) < 9 and 0 < int(given) <= MAX_OUTPUT_TOKENS):
        raise RequestError(Ending.INVALID, "x-tailcut-expected-tokens must be a whole number above zero")
    return int(given)


def _needs_largest_context(asked: Asked, route: Route) -> bool:
    """With no max_tokens, an engine stops where its context ends, and a prediction must not decide that.

    An unstreamed answer that shows such a cut is asked for again (`unlike.py`). Any other cannot risk one.
    """
    can_ask_again = route.is_read_exactly and not asked.stream and asked.prompt.choices == 1
    return asked.may_be_truncated or bool(route.read and not asked.prompt.max_tokens and not can_ask_again)


@dataclass
class Tickets:
    """Stands between a request and the predictor."""

    config: RouterConfig
    predictor: LivePredictor
    workers: Workers
    sizes: Sizes
    zone: str = ""
    """This router's."""

    def write(
        self,
        record: Record,
        asked: Asked,
        priority: int = 0,
        deadline_s: float = 0,
        prefix: Prefix | None = None,
    ) -> Ticket:
        """A request's first ticket takes the prefix out of its prompt, so a later one must be given it."""
        config, prompt = self.config, asked.prompt
        before = time.monotonic()
        caller = caller_of(record.headers, record.tenant) or record.client
        prediction = record.prediction = self.predictor.learner.predict(prompt, caller, _hint(record))
        now = time.monotonic()
        record.predict_s = now - before
        record.prompt = prompt
        tokens = record.prompt_tokens = self.sizes.tokens(prompt)
        longest = max(1, round(tokens * prompt.longest_share))
        record.choices = prompt.choices

        needs_largest = _needs_largest_context(asked, record.route)
        window = math.inf if needs_largest else longest + (prompt.max_tokens or prediction.p90)
        targets = self._with_room(targets_for(config, record.named, record.route, record.headers), window)
        pools = config.pools_for(window, targets, needs_plain_decoding=asked.needs_plain_decoding)
        home = home_among(pools, prediction.tokens)
        record.home = home.name
        target = record.named if len(targets) == 1 else home.target
        may_go_back = target != config.target and config.target in targets
        if may_go_back and not self.workers.one_serving(target):
            # The service's own model stands in. The home stays, so the autoscaler sees demand for that pool.
            target, may_go_back = config.target, False
        return Ticket(
            arrival=now,
            weights=target.weights,
            adapter=target.adapter,
            home=home.name,
            predicted=prediction.tokens,
            p90=prediction.p90,
            prompt_tokens=tokens,
            longest_tokens=longest if longest < tokens else 0,
            streamed=asked.stream,
            priority=priority,
            choices=prompt.choices,
            max_tokens=prompt.max_tokens or 0,
            prefix=prefix or self._prefix(asked, target, tokens),
            zone=self.zone,
            tenant=record.tenant,
            goal=record.goal,
            session=session_of(record.headers, record.tenant),
            ends_session=ends_its_session(record.headers),
            deadline_s=deadline_s,
            continuable=asked.continuable,
            may_hand_off=asked.separable and record.tier != FLEX and bool(config.decode_pools),
            needs_largest_context=needs_largest,
            needs_plain_decoding=asked.needs_plain_decoding,
            avoid=tuple(self.workers.speculating) if asked.needs_plain_decoding else (),
            may_go_back=may_go_back,
            is_pinned=REVISION_HEADER in record.headers,
            flex=record.tier == FLEX,
        )

    def without_hint(self, record: Record, asked: Asked) -> int:
        """The length that would be predicted if the client had not said what it expects."""
        caller = caller_of(record.headers, record.tenant) or record.client
        return self.predictor.learner.predict(asked.prompt, caller).tokens

    def _with_room(self, targets: set[Target], window: float) -> set[Target]:
        """Leaves out a smaller model whose context is too short, where the service's own is longer."""
        if len(targets) == 1:
            return targets
        needed = min(window, self.workers.largest_context(self.config.target))
        return {each for each in targets if (self.workers.largest_context(each) or needed) >= needed}

    def _prefix(self, asked: Asked, target: Target, tokens: int) -> Prefix:
        """In the model's own tokens. An engine caches a prompt apart for each adapter and each salt."""
        salt = zlib.crc32(f"{target.adapter}{asked.cache_salt or ''}".encode(errors="replace"))
        scale = tokens / asked.prompt.tokens
        prefix, asked.prompt.prefix = asked.prompt.prefix, []  # a request that waits holds only one copy
        return [(key ^ salt, int(length * scale)) for key, length in prefix]

    def learn(self, record: Record) -> None:
        """An answer that its client cut off still gives a least length."""
        finished = record.ending is Ending.COMPLETED
        is_comparable = record.route.is_read_exactly and record.attempts == 1
        if record.prompt and record.summary.prompt_tokens and is_comparable:
            self.sizes.observe(record.prompt, record.summary.prompt_tokens)
        if not (record.route.generates and (finished or record.ending in CUT_BY_THE_CLIENT)):
            return
        if record.prediction and record.summary.output_tokens:
            tokens = record.summary.output_tokens // record.choices
            capped = record.summary.finish_reason == "length"
            self.predictor.observe(record.prediction, tokens, finished=finished, capped=capped)
