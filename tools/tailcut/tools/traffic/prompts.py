"""The built-in workload: made-up prompts of three kinds, with the lengths that the sim engine gives them."""

import random

from tailcut.core.prompt import read_prompt
from tailcut.tools.readers.prompts import Row
from tailcut.workers.sim.lengths import Lengths

_SUBJECTS = "tides volcanoes railways bees compilers glaciers pensions vaccines bridges chess".split()
_PLACES = "Norway Peru Kenya Japan Canada Egypt Nepal Chile Ghana Fiji".split()
_KINDS = {
    "Answer yes or no: were {subject} studied in {place} before {year}?": 20,
    'Classify the sentiment of this sentence: "I loved the {year} talk on {subject} in {place}."': 15,
    "Which book from {year} covers {subject} in {place}?": 25,
    "Explain how {subject} changed life in {place} after {year}.": 32,
    "Write a detailed essay on the history of {subject} in {place} since {year}.": 8,
}


def made_up(count: int, seed: int) -> list[Row]:
    rng, lengths, rows = random.Random(seed), Lengths(), []
    for line, kind in enumerate(rng.choices(list(_KINDS), list(_KINDS.values()), k=count), 1):
        text = kind.format(
            subject=rng.choice(_SUBJECTS), place=rng.choice(_PLACES), year=rng.randint(1800, 2020)
        )
        request = {"messages": [{"role": "user", "content": text}]}
        prompt = read_prompt(request, chat=True)
        rows.append(Row(line, request, prompt, lengths.of(prompt), prompt.tokens, ""))
    return rows


def drawn(size: int, count: int, seed: int) -> list[int]:
    """`count` indexes below `size`, shuffled, with none repeated until all have been used."""
    rng = random.Random(seed)
    return [index for _ in range(-(-count // size)) for index in rng.sample(range(size), size)][:count]
