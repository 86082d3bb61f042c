"""Open-loop load: each request leaves at its time, and is timed from then, however the others fare."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tailcut.tools.readers.prompts import Row
from tailcut.tools.traffic.arrivals import Floats
from tailcut.tools.traffic.report import Outcomes, thirds
from tailcut.tools.traffic.senders import Answer, Sender

_NOTICEABLE_S = 0.1
"""An answer is `delayed` if its first token waited at least this long, or if it took twice its time alone."""


@dataclass
class Batch:
    """Requests that were sent in one go, and what came of them."""

    rows: Sequence[Row]
    answers: Sequence[Answer]
    due: Floats
    """When each should have left."""
    send_delays_s: Sequence[float]


async def send_batch(
    send: Sender, rows: Sequence[Row], arrivals: Floats, timeout_s: float, ended: Callable[[], object] = int
) -> Batch:
    answers, delays_s, start = [Answer() for _ in rows], [], time.monotonic()

    async def one(row: Row, answer: Answer) -> None:
        try:
            async with asyncio.timeout(timeout_s):
                await send(row.request, answer)
        except TimeoutError:
            answer.error = f"no end within {timeout_s:g} s"
        ended()

    async with asyncio.TaskGroup() as group:
        for row, answer, due in zip(rows, answers, (start + arrivals).tolist(), strict=True):
            while (early_s := due - time.monotonic()) > 0:
                await asyncio.sleep(max(early_s, 0.001))
            delays_s.append(-early_s)
            group.create_task(one(row, answer))
    return Batch(rows, answers, start + arrivals, delays_s)


async def drive(
    send: Sender, rows: Sequence[Row], arrivals: Floats, timeout_s: float, ended: Callable[[], object] = int
) -> Outcomes:
    return outcomes_of([await send_batch(send, rows, arrivals, timeout_s, ended)])


def _p99_ms(seconds: Sequence[float]) -> float:
    return round(float(np.quantile(seconds, 0.99)) * 1000, 1)


def outcomes_of(batches: Sequence[Batch]) -> Outcomes:
    """As if each batch had begun when the one before it ended."""
    rows = [row for batch in batches for row in batch.rows]
    answers = [answer for batch in batches for answer in batch.answers]
    outcomes = _outcomes(rows, answers, np.concatenate([batch.due for batch in batches]))
    start, began_s = 0, 0.0
    for batch in batches:
        own = slice(start, start := start + len(batch.rows))
        outcomes.arrival[own] = began_s + batch.due - batch.due[0]
        began_s = float((outcomes.arrival[own] + np.nan_to_num(outcomes.total[own], posinf=0)).max())
    outcomes.more |= {
        "send_delay_p99_ms": _p99_ms([each for batch in batches for each in batch.send_delays_s]),
        "errors": dict(Counter(answer.error for answer in answers if answer.error)),
        "error_messages": {answer.error: answer.message[:300] for answer in answers if answer.message},
    }
    if predicted_s := [answer.predict_s for answer in answers if answer.predict_s is not None]:
        outcomes.more["router_predict_p99_ms"] = _p99_ms(predicted_s)
    return outcomes


def _outcomes(rows: Sequence[Row], answers: Sequence[Answer], sent: Floats) -> Outcomes:
    known = [a.tokens or row.output_tokens or len(a.reads) for row, a in zip(rows, answers, strict=True)]
    tokens, total = np.array(known, float), np.array([answer.ended_at for answer in answers]) - sent
    first = np.array([math.inf if a.error else a.reads[0] if a.reads else a.ended_at for a in answers]) - sent
    waits = np.array([math.inf if answer.error else answer.queue_wait_s for answer in answers])
    gaps = [np.diff(answer.reads) for answer in answers]
    # The server's unloaded speed is taken from the fastest twentieth of this run.
    done, unloaded, delayed = np.isfinite(total), np.zeros(len(rows)), 0.0
    if (paced := done & (tokens >= np.median(tokens)) & (tokens > 1)).any():
        unloaded += tokens * np.quantile((total[paced] - first[paced]) / (tokens[paced] - 1), 0.05)
    if done.any():
        least_s, prompt = np.quantile(first[done], 0.05), np.array([row.prompt.tokens for row in rows])
        large = done & (prompt >= np.median(prompt[done]))
        first_alone = least_s + prompt * max(0, np.quantile((first[large] - least_s) / prompt[large], 0.25))
        unloaded += first_alone
        has_waited = first - 2 * first_alone > np.maximum(_NOTICEABLE_S, unloaded / 20)
        delayed = float(np.mean((has_waited | (total > 2 * unloaded + _NOTICEABLE_S))[done]))
    counts = np.eye(3)[np.repeat(thirds(unloaded), [len(each) for each in gaps])]
    more = {"delayed": round(delayed, 4)}
    return Outcomes(sent - sent[0], tokens, unloaded, waits, first, total, np.concatenate(gaps), counts, more)
