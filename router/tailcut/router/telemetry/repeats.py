"""How much of a prompt this router has seen before, which is what some cache could have had of it."""

from tailcut.core.prompt import Prefix

_KEYS_IN_A_GENERATION = 100_000


class Repeats:
    """Remembers the keys of recent prompts, each with the id of the latest request that had it."""

    def __init__(self) -> None:
        self._recent: dict[int, str] = {}
        self._older: dict[int, str] = {}

    def note(self, prefix: Prefix, request_id: str) -> tuple[int, str | None]:
        """Returns the leading tokens that an earlier prompt had too, and that request's id."""
        recent, older = self._recent, self._older
        seen = (
            (tokens, earlier)
            for key, tokens in reversed(prefix)
            if (earlier := recent.get(key) or older.get(key))
        )
        repeated = next(seen, (0, None))
        for key, _ in prefix:
            recent[key] = request_id
        if len(recent) > _KEYS_IN_A_GENERATION:
            self._older = recent
            self._recent = {}
        return repeated
