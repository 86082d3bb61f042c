"""How much of a prompt this router has seen before, which is what some cache could have had of it."""

from tailcut.core.prompt import Prefix

_KEYS_IN_A_GENERATION = 100_000


class Repeats:
    """Remembers the keys of recent prompts."""

    def __init__(self) -> None:
        self._recent: set[int] = set()
        self._older: set[int] = set()

    def note(self, prefix: Prefix) -> int:
        """Returns the leading tokens that an earlier prompt had too."""
        seen = (tokens for key, tokens in reversed(prefix) if key in self._recent or key in self._older)
        repeated = next(seen, 0)
        self._recent.update([key for key, _ in prefix])
        if len(self._recent) > _KEYS_IN_A_GENERATION:
            self._older = self._recent
            self._recent = set()
        return repeated
