"""Sends a request on to another kind of worker, when one could not take all of it.

The router only estimates a prompt's size, and behind `tailcut route` it is not told how engines were started.
So one worker's refusal is not the last word while another differs from it. Each function here returns the
ticket for another try, or None where any worker would answer the same.
"""

from dataclasses import replace

from tailcut.core.endings import Ending, RequestError
from tailcut.core.spec.routing import RouterConfig, home_among
from tailcut.router.fleet.workers import Workers
from tailcut.router.relay.errors import says_too_long
from tailcut.router.relay.summary import Summary
from tailcut.router.schedule.ticket import Ticket

_MOST_BLIND_TRIES = 8
"""Where workers do not say how large their context windows are, only trying them shows it."""


def _window_at(workers: Workers, url: str) -> int:
    offer = workers.known[url].last_offer if url in workers.known else None
    return (offer and offer.context_tokens) or 0


def _with_larger_window(ticket: Ticket, window: int, config: RouterConfig, workers: Workers) -> Ticket | None:
    """It may have to wait for a worker that is starting, or for one that has been ejected."""
    if ticket.may_go_back and workers.largest_context(ticket.target) <= window:
        ticket = replace(ticket, target=config.target, may_go_back=False)
    pools = config.pools_for(window + 1, [ticket.target], needs_plain_decoding=ticket.needs_plain_decoding)
    staffed = {worker.address.pool for worker in workers.known.values() if worker.last_offer}
    is_planned = any(pool.context_tokens for pool in config.pools)
    is_coming = is_planned and all(
        pool.name not in staffed and (pool.context_tokens or window + 1) > window for pool in pools
    )
    if workers.largest_context(ticket.target) <= window and not is_coming:
        return None
    return replace(ticket, requeued=True, too_small_context=window, home=home_among(pools, ticket.p90).name)


def _avoiding(ticket: Ticket, urls: list[str], workers: Workers) -> Ticket | None:
    avoid = tuple(dict.fromkeys([*ticket.avoid, *urls]))
    if any(worker.address.url not in avoid for worker in workers.serving(ticket.target)):
        return replace(ticket, requeued=True, avoid=avoid)
    return None


def after_refusal(
    ticket: Ticket, url: str, error: RequestError, config: RouterConfig, workers: Workers
) -> Ticket | None:
    if error.ending not in (Ending.INVALID, Ending.TOO_LARGE) or url in ticket.avoid:
        return None
    if "speculative" in str(error).lower() and url in workers.known:
        workers.known[url].speculates = True
        return _avoiding(ticket, workers.speculating, workers)
    # vLLM refuses a min_tokens that its window has no room for in terms of the max_tokens that it works out.
    if not (says_too_long(str(error)) or "max_tokens" in str(error)):
        return None
    window = _window_at(workers, url)
    if window > ticket.too_small_context and (larger := _with_larger_window(ticket, window, config, workers)):
        return larger
    if len(ticket.avoid) >= _MOST_BLIND_TRIES:
        return None
    no_larger = [each for each in workers.known if 0 < _window_at(workers, each) <= window]
    return _avoiding(ticket, [url, *no_larger], workers)


def after_answer(
    ticket: Ticket, url: str, summary: Summary, config: RouterConfig, workers: Workers
) -> Ticket | None:
    """For an unstreamed answer, which the end of a context window may have cut."""
    if summary.finish_reason != "length" or ticket.needs_largest_context:
        return None
    window, tokens = _window_at(workers, url), summary.output_tokens or 0
    filled_it = (summary.prompt_tokens or window) + tokens + 1 >= window > ticket.too_small_context
    if not filled_it or (ticket.max_tokens and tokens >= ticket.max_tokens):
        return None
    return _with_larger_window(ticket, window, config, workers)
