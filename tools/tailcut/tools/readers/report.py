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
    """What became of a file's rows. It is true if any row was bad, and as a string it names those."""

    path: Path
    problems: list[tuple[int, str]] = field(default_factory=list)
    """Each bad row's line, and what is wrong with it."""
    left_out: Counter[str] = field(default_factory=Counter)
    """Counts the rows that are well formed but are no answered request, by what they are instead."""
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
