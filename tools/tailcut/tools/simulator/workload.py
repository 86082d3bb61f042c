"""The requests of a simulated run, and what the router is told about their lengths."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr, ndtri
from scipy.stats import rankdata

from tailcut.core.goal import Goal
from tailcut.core.prompt import Prefix, Prompt, prefix_lengths
from tailcut.core.spec.routing import RouterConfig, home_among
from tailcut.router.predict.model import Predictor
from tailcut.router.schedule.ticket import Ticket
from tailcut.tools.readers.entries import Entry
from tailcut.tools.readers.prompts import Row
from tailcut.tools.traffic.arrivals import Floats
from tailcut.tools.traffic.prompts import drawn
from tailcut.tools.traffic.sessions import Turn
from tailcut.workers.sim.profile import Profile

_LEAST_SIMULATED_BLOCK = 256
"""Smaller blocks are cached at the lengths that the router keys, which is far quicker to simulate."""
DEFAULT_TAU = 0.3
"""About what the predictor reaches on traffic of a single kind."""


@dataclass(slots=True)
class Request:
    """One request's true sizes, and what the router is told."""

    prompt_tokens: int
    output_tokens: int
    predicted: int
    p90: int
    prefix: Prefix
    """As the router keys it."""
    blocks: Prefix
    """As an engine caches it."""
    prompt: Prompt | None = None
    tenant: str = ""
    goal: Goal | None = None
    """Its objective, where that is not the service's."""
    deadline_s: float = 0.0
    after: int = 0
    """For a later turn of a session: how many requests back is the one whose end it waits for."""
    think_s: float = 0.0
    """How long it then waits."""
    is_nested: bool = False
    """It is a subagent's turn."""


def ticket_for(request: Request, config: RouterConfig, now: float) -> Ticket:
    targets = [pool.target for pool in config.pools]
    home = home_among(config.pools_for(request.prompt_tokens + request.p90, targets), request.predicted)
    is_ours = config.routing.policy == "tailcut"
    return Ticket(
        arrival=now,
        weights=home.target.weights,
        home=home.name,
        predicted=request.predicted,
        p90=request.p90,
        prompt_tokens=request.prompt_tokens,
        prefix=request.prefix if is_ours else request.blocks,
        continuable=True,
        may_hand_off=True,
        tenant=request.tenant,
        goal=request.goal,
        deadline_s=request.deadline_s,
    )


def of_rows(rows: Sequence[Row], predictor: Predictor, cap: int | None = None) -> list[Request]:
    requests = []
    for row in rows:
        prompt, prediction = row.prompt, predictor.predict(row.prompt)
        output = max(1, min(row.output_tokens or 0, prompt.max_tokens or 1 << 30, cap or 1 << 30))
        tokens = row.prompt_tokens or prompt.tokens
        requests.append(
            Request(tokens, output, prediction.tokens, prediction.p90, prompt.prefix, prompt.prefix, prompt)
        )
    return requests


def of_trace(entries: Sequence[Entry], block_tokens: int, cap: int | None = None) -> list[Request]:
    """With a prediction of 0 where the trace has none: `with_errors` must follow."""
    requests = []
    for entry in entries:
        # An id may name a block's own text. It is cached only behind the same earlier blocks.
        ids = list(itertools.accumulate(entry.block_ids or (), lambda before, block: hash((before, block))))
        prompt, output = max(1, entry.prompt_tokens or 0), min(entry.output_tokens or 1, cap or 1 << 30)
        tokens = min(prompt, len(ids) * block_tokens)
        prefix = [(hash((at, ids[(at - 1) // block_tokens])), at) for at in prefix_lengths(tokens)]
        blocks = prefix
        if block_tokens >= _LEAST_SIMULATED_BLOCK:
            blocks = [(block, min(tokens, (n + 1) * block_tokens)) for n, block in enumerate(ids)]
        requests.append(Request(prompt, output, *(entry.prediction or (0, 0)), prefix, blocks))
    return requests


def in_sessions(requests: Sequence[Request], entries: Sequence[Entry]) -> list[Request]:
    """Makes each request wait for the one that its entry follows."""
    places = {id(entry): place for place, entry in enumerate(entries)}
    return [
        replace(request, after=place - places[id(entry.follows)], think_s=entry.delay_s or 0.0)
        if entry.follows
        else request
        for place, (request, entry) in enumerate(zip(requests, entries, strict=True))
    ]


def of_sessions(sessions: Iterable[Sequence[Turn]], cap: int | None = None) -> list[Request]:
    """With predictions of 0: `with_errors` must follow."""
    return [
        Request(
            turn.prompt_tokens,
            min(turn.output_tokens, cap or 1 << 30),
            0,
            0,
            turn.prefix,
            turn.blocks,
            after=turn.after,
            think_s=turn.think_s,
            is_nested=turn.is_nested,
        )
        for turns in sessions
        for turn in turns
    ]


def with_errors(requests: Sequence[Request], tau: float, seed: int) -> list[Request]:
    """A calibrated predictor of this Kendall tau: it sees each length's rank through Gaussian noise."""
    true = np.array([request.output_tokens for request in requests])
    rho = math.sin(math.pi * tau / 2)
    spread = math.sqrt(1 - rho**2)
    noise = np.random.default_rng([seed, 2]).standard_normal(len(true))
    centre = rho * (rho * ndtri((rankdata(true) - 0.5) / len(true)) + spread * noise)
    median, p90 = (
        np.quantile(true, ndtr(centre + z * spread), method="inverted_cdf") for z in (0, ndtri(0.9))
    )
    return [replace(r, predicted=int(m), p90=int(p)) for r, m, p in zip(requests, median, p90, strict=True)]


def at_random(requests: Sequence[Request], seed: int) -> list[Request]:
    """A predictor that is confident and knows nothing: each request gets the length of another."""
    others = [requests[index].output_tokens for index in drawn(len(requests), len(requests), seed + 1)]
    return [replace(request, predicted=n, p90=n) for request, n in zip(requests, others, strict=True)]


def foreseen(requests: Sequence[Request]) -> list[Request]:
    return [replace(r, predicted=r.output_tokens, p90=r.output_tokens) for r in requests]


def unrelated(request: Request, number: int) -> Request:
    """The same request, sharing its prompt only with others that are given the same number."""
    if not (number and request.blocks):
        return request
    prefix, blocks = (
        [(hash((key, number)), n) for key, n in keys] for keys in (request.prefix, request.blocks)
    )
    return replace(request, prefix=prefix, blocks=blocks)


def repeated(requests: Sequence[Request], order: Sequence[int]) -> list[Request]:
    """A request that comes again is a new one: no cache knows its prompt."""
    return [unrelated(requests[index], position // len(requests)) for position, index in enumerate(order)]


def in_order(requests: Sequence[Request], arrivals: Floats) -> tuple[list[Request], Floats]:
    """Sorted by arrival. A session's turn still waits for the same earlier one."""
    order = np.argsort(arrivals, kind="stable")
    places = np.argsort(order).tolist()
    turns = ((requests[at], places[at] - places[at - requests[at].after]) for at in order.tolist())
    return [replace(request, after=after) if after else request for request, after in turns], arrivals[order]


def sizes(requests: Sequence[Request]) -> tuple[Floats, Floats]:
    """Prompt tokens and output tokens."""
    prompt, output = np.array([(r.prompt_tokens, r.output_tokens) for r in requests], float).T
    return prompt, output


def usual_tokens(requests: Sequence[Request]) -> int:
    """The context that the usual step of an answer reads, to the nearest power of two."""
    prompt, output = sizes(requests)
    return 1 << round(math.log2(max(256, np.average(prompt + output / 2, weights=output))))


def capacity(requests: Sequence[Request], profile: Profile, slots: int) -> float:
    """Requests a second that one replica serves with full, continuous batches and no cache hit."""
    prompt, output = sizes(requests)
    resident = float(np.average(prompt + output / 2, weights=output))
    running = max(1, min(slots, profile.kv_tokens / resident))
    steps_s = output.mean() / running * profile.weights_ms(running) / 1000
    return float(1 / (profile.work_s(prompt, output).mean() + steps_s))
