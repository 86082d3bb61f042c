"""The predictor on traffic that it has never seen: whole sources are left out of training, then replayed."""

import random
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchmarks.support.inputs import Inputs, print_table
from benchmarks.support.scenario import Scenario, totals
from tailcut.core.prompt import summarise, turns_of
from tailcut.router.predict.evaluate import tau
from tailcut.router.predict.example import Example
from tailcut.router.predict.learner import Learner
from tailcut.router.predict.model import Predictor
from tailcut.router.predict.train import train
from tailcut.tools.readers.examples import example_of
from tailcut.tools.readers.prompts import Row
from tailcut.tools.readers.traffic import read_rows
from tailcut.tools.simulator import workload

LEFT_OUT = {
    "chat": ("mtbench101", "mteval", "mtrag"),
    "code and tools": ("gpteacher_code", "gpteacher_tools", "humaneval_infill", "zeroeval_crux"),
    "long form and maths": ("arena_hard_v2", "biggen", "hellobench", "zeroeval_gsm", "zeroeval_math_l5"),
}
LEARNED_BY, TRAINING_TAKES = 2000, 50
"""Both are counted in requests."""


def _replayed(base: Predictor, rows: list[Row]) -> list[tuple[int, int]]:
    learner, guesses, ready = Learner(base), [], dict[int, list[Example]]()
    for at, row in enumerate(rows):
        prediction = learner.predict(row.prompt)
        guesses.append((prediction.tokens, prediction.p90))
        if at < LEARNED_BY:
            learner.observe(prediction, row.output_tokens or 0, uncut=True)
            if at in ready:
                learner.challenge(Predictor(train(ready[at], base.model)))
            elif sample := learner.to_train_on():
                ready[at + TRAINING_TAKES] = sample
    return guesses


def _left_out(name: str, rows: list[Row]) -> list[object]:
    base = Predictor(train([example_of(row) for row in rows if row.source not in LEFT_OUT[name]]))
    stream = [row for row in rows if row.source in LEFT_OUT[name]]
    random.Random(0).shuffle(stream)
    (median, p90), true = np.array(_replayed(base, stream)).T, np.array([row.output_tokens for row in stream])
    later, offline = stream[LEARNED_BY:], Predictor(train(list(map(example_of, stream[:LEARNED_BY]))))
    taus = [tau([p.predict(row.prompt).tokens for row in later], true[LEARNED_BY:]) for p in (base, offline)]
    requests = workload.of_rows(later, base)
    learned = [
        replace(r, predicted=int(m), p90=int(p))
        for r, m, p in zip(requests, median[LEARNED_BY:], p90[LEARNED_BY:], strict=True)
    ]
    ours, foreseen = Scenario(learned, slots=8), Scenario(workload.foreseen(requests), slots=8)
    plain, got, best = (totals(run)[0] for run in (ours.run("least-loaded"), ours.run(), foreseen.run()))
    covered = float(np.mean((true <= p90)[200:500]))
    return [
        name,
        covered,
        taus[0],
        tau(median[LEARNED_BY:], true[LEARNED_BY:]),
        taus[1],
        f"{(plain - got) / (plain - best):.0%}",
    ]


def _microseconds(learner: Learner, requests: list[dict[str, object]]) -> list[float]:
    costs = []
    for request in requests:
        before, chat = time.perf_counter(), "messages" in request
        learner.predict(summarise(request, turns_of(request, chat), chat=chat))
        costs.append((time.perf_counter() - before) * 1e6)
    return list(np.quantile(costs, [0.5, 0.99]))


def _costs(rows: list[Row]) -> Iterator[list[object]]:
    learner, text = Learner(Predictor.load()), " ".join(row.prompt.head for row in rows)
    yield ["the prompt file", *_microseconds(learner, [row.request for row in rows])]
    for name, size in (("10 kB", 10_000), ("1 MB", 1_000_000)):
        prompts = (
            (text[at * 97 :] * (1 + size // len(text)) * 2)[: size - 300] + text[at * 97 :][:300]
            for at in range(300)
        )
        yield [name, *_microseconds(learner, [{"prompt": prompt} for prompt in prompts])]


def run(inputs: Inputs) -> None:
    print_table(["prediction with features, µs", "p50", "p99"], _costs(inputs.rows))
    if not (inputs.prompts and (path := inputs.prompts.with_name("train.jsonl.gz")).exists()):
        print("Left out: there is no train.jsonl.gz beside PROMPTS.")
        return
    rows = read_rows(path, labelled=True)[0]
    heads = [
        "left out",
        "p90 coverage, requests 200 to 500",
        "tau at first",
        "after 2,000",
        "trained offline",
        "share of the short p99 gain of true lengths (simulated)",
    ]
    print_table(heads, (_left_out(name, rows) for name in LEFT_OUT))
