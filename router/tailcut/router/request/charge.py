"""One request's charge against its key's limits: made when it is admitted, and corrected when it ends."""

import time

from tailcut.core.files.keys import Key
from tailcut.router.admit import limits
from tailcut.router.admit.body import Asked
from tailcut.router.admit.quota import Claim
from tailcut.router.peers.quotas import Quotas
from tailcut.router.telemetry.metering import Metered
from tailcut.router.telemetry.record import Record


class Charge:
    """It also keeps the record's `allowance` up to date."""

    def __init__(self, quotas: Quotas, key: Key, record: Record) -> None:
        self._quotas = quotas
        self._key = key
        self._record = record
        self._admitted: Claim | None = None

    async def make(self, asked: Asked, prompt_tokens: int, tokens_each: int) -> None:
        """Raises if the request must be refused. `max_tokens` only caps the prediction that is charged."""
        route = self._record.route
        prompt_tokens = prompt_tokens if route.needs_gpu else 0
        output_tokens = tokens_each * asked.sequences if route.generates else 0
        claim = limits.claim_for(self._key, self._record.tier, asked, prompt_tokens, output_tokens)
        lack = await self._quotas.admit(claim)
        self._note_allowance(claim)
        if error := limits.refusal(self._key, lack):
            raise error
        self._admitted = claim

    def settle(self, used: Metered) -> None:
        """Cached tokens count in full, or the allowance would show what was cached."""
        if claim := self._admitted:
            tokens = used.prompt_tokens + used.output_tokens
            self._quotas.settle(claim, limits.seconds_of_tokens(self._key, tokens))
            if self._record.first_token_at is None:  # otherwise the headers have been sent
                self._note_allowance(claim)

    def _note_allowance(self, claim: Claim) -> None:
        books = self._quotas.books
        used = books.used(claim.account, time.monotonic())
        self._record.allowance = limits.allowance(self._key, used, books.share)
