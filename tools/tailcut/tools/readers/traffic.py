"""The one reader of users' traffic: traces, prompt files, gateways' logs and Tailcut's own.

`Traffic` finds all that a file holds. A command then takes the view that it needs, which leaves out the
rows that lack it, and notes in `report` what was read.
"""

import contextlib
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tailcut.core.endings import RequestError
from tailcut.core.errors import InputError
from tailcut.core.timeline import Timeline
from tailcut.tools.readers.columns import Columns, Hints, plain_name, role_of, unit_of
from tailcut.tools.readers.entries import Entries, Entry
from tailcut.tools.readers.prompts import Row
from tailcut.tools.readers.records import read_records
from tailcut.tools.readers.report import Report, printable
from tailcut.tools.readers.times import Clock

_BLOCK_SIZES = [1 << power for power in range(13)]
_MOONCAKE_BLOCK_TOKENS = 512
_BAILIAN_BLOCK_TOKENS = 16
_ROWS_TO_JUDGE_BLOCKS = 2000


class HoldsSessionsError(InputError):
    """The file holds an agent's sessions, which only the simulator can play."""


def _in_words(seconds: float) -> str:
    return (
        f"{seconds:.3g} s"
        if seconds < 600
        else f"{seconds / 60:.0f} min"
        if seconds < 18_000
        else f"{seconds / 3600:.1f} h"
    )


def one_service(timelines: Sequence[Timeline], chosen: str | None) -> str:
    """Models differ in speed and in length, so a log of several is never read as one."""
    names = sorted({each.service for each in timelines} - {""})
    if chosen in names or (chosen is None and len(names) <= 1):
        return chosen or "".join(names)
    there = printable(", ".join(names)) or "none by name"
    raise InputError(f"its services are: {there}. Give one of them with --service")


class Traffic:
    """All the requests in one file."""

    def __init__(self, path: Path, hints: Hints | None = None, *, needs_answers: bool = True) -> None:
        """With `needs_answers`, a chat that ends in an answer is a transcript, and not a prompt."""
        self.report = Report(path)
        self._hints = hints or Hints()
        self._columns = Columns(self._hints)
        self.entries: list[Entry] = []
        self.block_tokens = 0
        self._how_timed = ""
        with self._naming_the_file():
            self._read(needs_answers)
            self._columns.check_given()
        self._drop_totals()

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise (
                error if str(self.report.path) in str(error) else type(error)(f"{self.report.path}: {error}")
            ) from None

    def _read(self, needs_answers: bool) -> None:
        entries = Entries(self._columns)
        for line, record in read_records(self.report.path, self._columns.knows, self.report):
            if isinstance(record.get("requests"), list):
                raise HoldsSessionsError(
                    "it holds sessions, which have no text and no times: use simulate or plan"
                )
            try:
                self.entries += list(entries.of(line, record, splits=needs_answers))
            except (ValueError, RequestError) as error:
                self.report.add(line, error)
            except (AttributeError, TypeError, KeyError, RecursionError):
                self.report.add(line, "its messages, request or response do not have the usual shape")

    def _drop_totals(self) -> None:
        """Leaves out a last row that has no label and is the sum of the others."""
        *others, last = self.entries if len(self.entries) > 3 else [None]
        sizes = ("prompt_tokens", "output_tokens")
        if last and all(
            0 < sum(getattr(e, size) or 0 for e in others if e) == getattr(last, size) for size in sizes
        ):
            self.report.left_out["of totals"] += 1
            self.entries.pop()

    @property
    def has_text(self) -> bool:
        return any(entry.row for entry in self.entries)

    @property
    def has_times(self) -> bool:
        return len({entry.time for entry in self.entries if entry.time}) > 1

    def having(
        self, entries: Sequence[Entry], has: Callable[[Entry], object], what: str, *roles: str
    ) -> list[Entry]:
        """Returns the entries for which `has` holds. The others are bad rows. If none holds, the file is
        refused."""
        kept = [entry for entry in entries if has(entry)]
        if not kept:
            is_explained = self.report and not entries
            cause = self._columns.missing(what, roles) if entries else self.report.summary or "it has no rows"
            raise InputError(
                f"no usable rows in {self.report}" if is_explained else f"{self.report.path}: {cause}"
            )
        for entry in (entry for entry in entries if not has(entry)):
            self.report.add(entry.line, f"no {what}")
        self.report.problems.sort()
        return kept

    def keep_one_service(self) -> None:
        with self._naming_the_file():
            name = one_service([entry.logged for entry in self.entries if entry.logged], self._hints.service)
        kept = [entry for entry in self.entries if not entry.logged or entry.logged.service in (name, "")]
        if others := len(self.entries) - len(kept):
            self.report.left_out["of other services"] += others
        self.entries = kept

    def answered(self) -> list[Entry]:
        """The standard requests that got an answer, with its length."""
        self.keep_one_service()
        self.report.left_out.update(filter(None, (entry.left_out_as for entry in self.entries)))
        kept = [entry for entry in self.entries if not entry.left_out_as]
        return self.having(
            kept, lambda e: e.output_tokens, "output_tokens, usage or response", "output_tokens", "response"
        )

    def with_text(self, entries: Sequence[Entry]) -> list[Entry]:
        return self.having(entries, lambda entry: entry.row, "messages or prompt", "prompt", "request")

    def timed(self, entries: Sequence[Entry]) -> list[Entry]:
        """Sorts entries by time, and sets `at_s` from the first. If you call `sized`, do so before this."""
        entries, kept = self.having(entries, lambda entry: entry.time, "time", "time"), []
        with self._naming_the_file():
            clock = Clock([entry.time for entry in entries], self._hints)
            for entry in entries:
                try:
                    entry.at_s = clock.seconds(entry.time)
                    kept.append(entry)
                except ValueError as error:
                    self.report.add(entry.line, error)
            self.having(kept, bool, "time")
            self._check_order(kept)
            unit_s, self._how_timed = clock.unit([entry.at_s for entry in kept], self._declared_unit(kept))
        kept.sort(key=lambda entry: entry.at_s)
        first = kept[0].at_s
        for entry in kept:
            entry.at_s = (entry.at_s - first) * unit_s
        if not math.isfinite(kept[-1].at_s):
            raise InputError(f"{self.report.path}: its times are too far apart to count")
        return kept

    def _check_order(self, entries: Sequence[Entry]) -> None:
        """Checks that the times are arrivals, which mostly rise or mostly fall. Latencies do neither."""
        name = self._columns.used["time"]
        is_vague = (role_of(name) or ("",))[0] == "clock" and "time" not in self._hints.columns
        steps = [b.at_s > a.at_s for a, b in itertools.pairwise(entries) if b.at_s != a.at_s]
        is_small = max(entry.at_s for entry in entries) < 1e9 and ":" not in entries[0].time
        if is_vague and is_small and len(steps) >= 20 and 0.25 < statistics.fmean(steps) < 0.75:
            raise InputError(f"{name!r} is in no order, so it may be a latency: give --column time=NAME")

    def _has_column(self, name: str) -> bool:
        return name in map(plain_name, self._columns.found)

    def _declared_unit(self, entries: Sequence[Entry]) -> str | None:
        """The unit of time that the column's name gives, or that the format does: Bailian's, BurstGPT's or
        Mooncake's."""
        if unit := unit_of(self._columns.used["time"]):
            return unit
        if self._has_column("chatid") or self._has_column("logtype") or entries[0].logged:
            return "s"
        is_whole = all(entry.at_s.is_integer() for entry in entries) and entries[0].at_s < 1e9
        if "blocks" in self._columns.used and is_whole:
            if self.block_tokens not in (0, _MOONCAKE_BLOCK_TOKENS) and not self._hints.time_unit:
                raise InputError("its times could be seconds or milliseconds: give --time-unit s or ms")
            return "ms"
        return None

    def sized(self, entries: Sequence[Entry]) -> list[Entry]:
        """Returns the entries that have a prompt's length. Where they name blocks, it also finds
        `block_tokens`."""
        kept = self.having(
            entries, lambda e: e.prompt_tokens is not None, "prompt_tokens", "prompt_tokens", "prompt"
        )
        if named := [entry for entry in kept[:_ROWS_TO_JUDGE_BLOCKS] if entry.block_ids]:
            with self._naming_the_file():
                self.block_tokens = (
                    self._hints.block_tokens or named[0].block_tokens or self._block_size_of(named)
                )
        return kept

    def _block_size_of(self, entries: Sequence[Entry]) -> int:
        def misses(size: int) -> int:
            return sum(
                abs(len(entry.block_ids or ()) - (entry.prompt_tokens or 0) / size) >= 1 for entry in entries
            )

        fitting = [size for size in _BLOCK_SIZES if misses(size) <= len(entries) / 10]
        usual = _BAILIAN_BLOCK_TOKENS if self._has_column("chatid") else _MOONCAKE_BLOCK_TOKENS
        if len(fitting) == 1 or usual in fitting:
            return usual if usual in fitting else fitting[0]
        raise InputError(
            "its lengths and block ids do not tell how many tokens a block has: give --block-tokens"
        )

    def describe(self, entries: Sequence[Entry]) -> Report:
        """Notes what a command is about to use."""
        facts = [f"{len(entries):,} request{'s' * (len(entries) != 1)}"]
        if self._how_timed:
            span_s = entries[-1].at_s
            facts[0] += f" over {_in_words(span_s)}" + (
                f", {(len(entries) - 1) / span_s:.3g} a second" if span_s else ""
            )
        for what, size in (("prompt", "prompt_tokens"), ("answer", "output_tokens")):
            if known := [tokens for entry in entries if (tokens := getattr(entry, size))]:
                facts.append(f"median {what} {statistics.median(known):,.0f} tokens")
        if estimates := sum(entry.is_estimate and bool(entry.output_tokens) for entry in entries):
            facts.append(f"length estimated from the text for {estimates:,}")
        notes = {"time": self._how_timed, "blocks": self.block_tokens and f"{self.block_tokens} tokens each"}
        used = [
            (role if role == name else f"{role} from {name[:40]}")
            + (f" ({notes[role]})" if role in notes else "")
            for role, name in self._columns.used.items()
            if notes.get(role, True)
        ]
        self.report.facts = [*facts, f"columns: {', '.join(used)}"]
        return self.report


def read_rows(path: Path, hints: Hints | None = None, *, labelled: bool) -> tuple[list[Row], Report]:
    """The requests that have text. With `labelled`, they need the length of their answers too."""
    traffic = Traffic(path, hints, needs_answers=labelled)
    entries = traffic.with_text(traffic.answered() if labelled else traffic.entries)
    return [entry.row for entry in entries if entry.row], traffic.describe(entries)


def read_arrivals(path: Path, hints: Hints | None = None) -> tuple[list[float], Report]:
    """When requests came, whatever became of them."""
    traffic = Traffic(path, hints)
    traffic.keep_one_service()
    entries = [entry for entry in traffic.entries if entry.left_out_as != "of flex work"]
    entries = traffic.timed(traffic.sized(entries) if any(entry.block_ids for entry in entries) else entries)
    return [entry.at_s for entry in entries], traffic.describe(entries)
