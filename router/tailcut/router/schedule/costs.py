"""How long requests take. Order, placement, shedding, demand and the watchdog all ask here."""

from tailcut.router.schedule.ticket import Ticket

ASSUMED_TOKEN_S = 0.02
_ANSWERS_TO_REFUSE_BY = 20

# Placement weighs load in KV tokens, the unit in which a decode step grows. For an 8B model on an H100:
SEQUENCE_COST = 600
"""For each running answer."""
PREFILL_COST = 3
"""For each prompt token that has yet to be computed."""


class _Pace:
    """Recent seconds over recent tokens."""

    def __init__(self, keep: float) -> None:
        self._keep = keep
        self._seconds = 0.0
        self._tokens = 0.0
        self.answers = 0

    def observe(self, seconds: float, tokens: float) -> None:
        self._seconds = self._keep * self._seconds + seconds
        self._tokens = self._keep * self._tokens + tokens
        self.answers += 1

    @property
    def token_s(self) -> float:
        return self._seconds / self._tokens if self._tokens else ASSUMED_TOKEN_S


class Costs:
    """Seconds, learned from the answers served."""

    def __init__(self, pools: list[str]) -> None:
        self._true = _Pace(0.99)
        self._predicted = _Pace(0.99)
        self._by_home = {pool: _Pace(0.998) for pool in pools}

    def scheduled(self, ticket: Ticket, seconds: float, tokens: int) -> None:
        """Learns from a whole answer that this router's scheduler placed."""
        self._true.observe(seconds, tokens / ticket.choices)
        self._predicted.observe(seconds, ticket.predicted)

    def relayed(self, ticket: Ticket, seconds: float) -> None:
        """Learns from a whole answer that went through this router."""
        self._by_home[ticket.home].observe(seconds, ticket.predicted)

    @property
    def token_s(self) -> float:
        return self._true.token_s

    def surely_s(self, predicted: float) -> float:
        """The slot time of so many predicted tokens. Zero until enough is known to refuse a request by."""
        return (
            predicted * self._predicted.token_s if self._predicted.answers >= _ANSWERS_TO_REFUSE_BY else 0.0
        )

    def demand_s(self, home: str) -> float:
        """The slot time of one predicted token."""
        return self._by_home[home].token_s

    @staticmethod
    def order_delay_s(prompt_tokens: int) -> float:
        """A prefill holds up every answer beside it, so it weighs more than its own time."""
        return 2e-4 * prompt_tokens

    @staticmethod
    def fastest_prefill_s(prompt_tokens: int) -> float:
        return prompt_tokens / 80_000 + 0.02

    @staticmethod
    def slowest_s(prompt_tokens: int, output_tokens: int) -> float:
        return 0.002 * prompt_tokens + 0.25 * output_tokens
