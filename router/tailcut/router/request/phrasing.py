"""Puts a request in one worker's terms, and its reply back in the client's: the model's name, the priority,
the cache salt, and what was cached."""

import re
from collections.abc import Callable
from typing import Any

from tailcut.router.admit.body import Asked, with_changes
from tailcut.router.admit.routes import CHAT, COHERE_CHAT
from tailcut.router.fleet.workers import Workers
from tailcut.router.relay.renaming import Renaming
from tailcut.router.schedule.ticket import Ticket
from tailcut.router.telemetry.record import Record

# Inside a JSON string quotes are escaped, so this matches no text of an answer.
_CACHED_TOKENS = re.compile(rb'"cached_tokens": ?[\d.]+')


def _without_cached_tokens(reply: bytes) -> bytes:
    return _CACHED_TOKENS.sub(b'"cached_tokens":null', reply)


class Phrasing:
    """For one call. Where both speak alike, as they usually do, it changes nothing."""

    def __init__(self, workers: Workers, url: str, ticket: Ticket, asked: Asked, record: Record) -> None:
        target, dialect = ticket.target, workers.dialect_at(url)
        name = workers.name_for(url, target)
        self.is_served = name is not None
        self._route = record.route
        self._changes: dict[str, Any] = {}
        # With no name, a worker answers with its own model. One that was not listed is the worker's to judge.
        must_be_named = record.model if asked.model else target.adapter or dialect.needs_model
        if name and must_be_named and asked.model != name:
            self._changes["model"] = name
        has_priority = ticket.priority or asked.priority is not None
        if dialect.priority_sign != 1 and (
            has_priority or (dialect.needs_priority and record.route.needs_gpu)
        ):
            self._changes["priority"] = dialect.priority_for(ticket.priority)
        refuses_salt = dialect.salts_only_chats and record.route is not CHAT
        if record.is_keyed and refuses_salt:
            self._changes["cache_salt"] = None
        # Where the salt has no effect, that count would tell a tenant what others have asked.
        self._hides_cache = record.is_keyed and (refuses_salt or record.route is COHERE_CHAT)
        theirs = workers.name_at(url) or ""
        is_smaller = target.base != record.named.base
        shown = target.weights if is_smaller else record.model or name or theirs
        self._renaming = Renaming(theirs, shown) if shown != theirs else None
        self._prompt_usage = record.prompt_usage

    def request(self, body: list[bytes]) -> list[bytes]:
        return with_changes(body, self._changes, self._route) if self._changes else body

    def streamed(self, write: Callable[[bytes], None]) -> Callable[[bytes], None]:
        renaming, hides_cache, prompt_usage = self._renaming, self._hides_cache, self._prompt_usage

        def rephrased(events: bytes) -> None:
            events = prompt_usage.events(events) if prompt_usage else events
            events = _without_cached_tokens(events) if hides_cache else events
            write(renaming.events(events) if renaming else events)

        return rephrased if renaming or hides_cache or prompt_usage else write

    def unstreamed(self, answer: bytes) -> bytes:
        answer = self._prompt_usage.unstreamed(answer) if self._prompt_usage and answer else answer
        answer = _without_cached_tokens(answer) if self._hides_cache else answer
        return self._renaming.unstreamed(answer) if self._renaming and answer else answer
