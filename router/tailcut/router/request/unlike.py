"""Sends a request on to another kind of worker, when one could not take all of it.

The router only estimates a prompt's size, and behind `tailcut route` it is not told how engines were started.
So one worker's refusal is not the last word while another differs from it.
"""

from msgspec.structs import replace

from tailcut.core.endings import Ending, RequestError
from tailcut.core.http.client import TransportError
from tailcut.core.spec.routing import PoolRoute, RouterConfig, home_among
from tailcut.router.fleet.workers import Worker, Workers
from tailcut.router.relay.errors import says_too_long
from tailcut.router.relay.summary import Summary
from tailcut.router.schedule.ticket import Ticket

_MOST_TRIES = 9
"""Workers that do not say how they differ can only be tried, and each try costs an engine a little."""


class Unlike:
    """For one request. Each `after_` method returns the ticket for another try, or None where any worker
    would answer the same."""

    def __init__(self, config: RouterConfig, workers: Workers) -> None:
        self._config = config
        self._workers = workers
        self._tried: list[str] = []
        self._said_to_speculate: list[Worker] = []

    def after_refusal(self, ticket: Ticket, url: str, error: RequestError | TransportError) -> Ticket | None:
        worker = self._workers.known.get(url)
        is_last = url in self._tried or len(self._tried) >= _MOST_TRIES
        is_refusal = isinstance(error, RequestError) and error.ending in (Ending.INVALID, Ending.TOO_LARGE)
        if worker is None or is_last or not is_refusal:
            return None
        self._tried.append(url)
        if ticket.needs_plain_decoding and "speculative decoding" in str(error):
            self._said_to_speculate.append(worker)
            return self._avoiding(ticket, [url])
        # vLLM refuses a min_tokens that its window has no room for in terms of a max_tokens of its own.
        if not (says_too_long(str(error)) or "max_tokens" in str(error)):
            return None
        window = self._window_of(worker)
        if window > ticket.too_small_context and (larger := self._with_larger_window(ticket, window)):
            return larger
        known = self._workers.known.items()
        return self._avoiding(
            ticket, [url, *(at for at, each in known if 0 < self._window_of(each) <= window)]
        )

    def after_answer(self, ticket: Ticket, url: str, summary: Summary, *, is_streamed: bool) -> Ticket | None:
        """The end of a context window may have cut an answer. A stream cannot be asked for again."""
        # Only now is their word believed, since a refusal may merely quote a bad request.
        for refuser in self._said_to_speculate:
            refuser.speculates = refuser.address.url != url
        worker, tokens = self._workers.known.get(url), summary.output_tokens or 0
        if is_streamed or summary.finish_reason != "length" or ticket.needs_largest_context or not worker:
            return None
        window = self._window_of(worker)
        filled_it = (summary.prompt_tokens or window) + tokens + 1 >= window > ticket.too_small_context
        if not filled_it or (ticket.max_tokens and tokens >= ticket.max_tokens):
            return None
        return self._with_larger_window(ticket, window)

    def _window_of(self, worker: Worker) -> int:
        """As it says, or else as its pool is planned. It is 0 if neither is known."""
        planned = (pool.context_tokens for pool in self._config.pools if pool.name == worker.address.pool)
        return (worker.last_offer and worker.last_offer.context_tokens) or next(planned, 0) or 0

    def _pools_for(self, ticket: Ticket, window: int) -> list[PoolRoute]:
        is_plain = ticket.needs_plain_decoding
        return self._config.pools_for(window, [ticket.target], needs_plain_decoding=is_plain)

    def _has_more_than(self, ticket: Ticket, window: int) -> bool:
        """Whether a worker with a larger window could take it, now or once its pool has one."""
        workers = [worker for worker in self._workers.known.values() if worker.last_offer]
        is_planned = any(pool.context_tokens for pool in self._config.pools)
        for pool in self._pools_for(ticket, 0):
            own = [worker for worker in workers if worker.address.pool == pool.name]
            if any(self._window_of(each) > window and each.address.url not in ticket.avoid for each in own):
                return True
            if is_planned and not own and (pool.context_tokens or window + 1) > window:
                return True
        return False

    def _with_larger_window(self, ticket: Ticket, window: int) -> Ticket | None:
        """It may have to wait for a worker that is starting, or for one that has been ejected."""
        if ticket.may_go_back and self._workers.largest_context(ticket.target) <= window:
            ticket = replace(ticket, weights=self._config.target.weights, may_go_back=False)
        if not self._has_more_than(ticket, window):
            return None
        home = home_among(self._pools_for(ticket, window + 1), ticket.p90)
        return replace(ticket, requeued=True, too_small_context=window, home=home.name)

    def _avoiding(self, ticket: Ticket, urls: list[str]) -> Ticket | None:
        avoid = tuple(dict.fromkeys([*ticket.avoid, *urls]))
        pools = {pool.name for pool in self._pools_for(ticket, 0)}
        serving = (worker.address for worker in self._workers.serving(ticket.target))
        if any(address.url not in avoid and address.pool in pools for address in serving):
            return replace(ticket, requeued=True, avoid=avoid)
        return None
