"""What became of a file's rows, for the line or two in which a command says what it read."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

_SHOWN = 5


def printable(text: str) -> str:
    """A file's own words, fit for a terminal."""
    return "".join(filter(str.isprintable, text))


@dataclass
class Report:
    """True if any row was bad. As a string it names those."""

    path: Path
    problems: list[tuple[int, str]] = field(default_factory=list)
    """By line."""
    left_out: Counter[str] = field(default_factory=Counter)
    """Rows that are in order, but are no request or no answer, by what they are."""
    facts: list[str] = field(default_factory=list)

    def add(self, line: int, problem: object) -> None:
        self.problems.append((line, printable(str(problem))[:300]))

    def __bool__(self) -> bool:
        return bool(self.problems)

    def __str__(self) -> str:
        shown = "; ".join(f"line {line}: {problem}" for line, problem in self.problems[:_SHOWN])
        more = f"; and {len(self.problems) - _SHOWN} more" if len(self.problems) > _SHOWN else ""
        return f"{self.path}: {len(self.problems)} bad row{'s' * (len(self.problems) != 1)} ({shown}{more})"

    @property
    def summary(self) -> str:
        left_out = ", ".join(f"{count:,} {what}" for what, count in self.left_out.items())
        return printable("; ".join([*self.facts, *([f"left out: {left_out}"] if left_out else [])]))
