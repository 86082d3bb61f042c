"""Made-up prompts whose lengths follow from their words, for training and evaluating."""

import json
import random

KINDS = {"Label this note about": 4, "Summarise the report on": 90, "Draft a handbook about": 900}
TOPICS = ["bees", "tides", "glass", "trains", "maps", "bread", "moss", "clocks", "kites", "salt"]


def rows(count, seed=0, kinds=KINDS):
    rng = random.Random(seed)
    for _ in range(count):
        opening, median = rng.choice(list(kinds.items()))
        text = f"{opening} {' and '.join(rng.sample(TOPICS, 3))}."
        tokens = max(1, round(median * rng.lognormvariate(0, 0.3)))
        yield {"messages": [{"role": "user", "content": text}], "output_tokens": tokens}


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
