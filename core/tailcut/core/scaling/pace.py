"""The time between tokens that the objective allows. The fuller a replica's batch, the slower its tokens.

`timePerOutputToken` gives it outright. `totalP99` gives it once the traffic has shown how long its longest
answers are. If the p99 is 8 s while a token takes 10 ms, it lasts for 800 tokens. A bound of 12 s then
allows 15 ms.
"""

import math
from collections import deque

from tailcut.core.goal import NO_BOUND_S, Goal
from tailcut.core.stats import Times, merged, quantile_s

_MEMORY = 5
"""In spells. Fewer have too few answers for a p99, and more would be slow to follow a change of traffic."""
_LEAST_ANSWERS = 100


class Pace:
    """Learns how many tokens' time the p99 of whole answers lasts."""

    def __init__(self) -> None:
        self._spells: deque[Times] = deque(maxlen=_MEMORY)
        self.tokens_at_p99 = 0.0

    def learn(self, times: Times) -> None:
        """Takes the times of a spell that had no backlog. Those of any other are mostly of waiting."""
        if not times.token_s:
            return
        self._spells.append(times)
        totals = merged(each.total for each in self._spells)
        if sum(totals.values()) >= _LEAST_ANSWERS:
            decode_s = sum(each.decode_seconds for each in self._spells)
            token_s = decode_s / sum(each.decode_tokens for each in self._spells)
            self.tokens_at_p99 = (quantile_s(totals, 0.99) or 0.0) / token_s

    def token_s(self, goal: Goal) -> float:
        if self.tokens_at_p99 and goal.total_s < NO_BOUND_S:
            return min(goal.token_s, goal.total_s / self.tokens_at_p99)
        return goal.token_s if goal.token_s < NO_BOUND_S else math.inf
