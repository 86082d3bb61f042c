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
from tailcut.tools.readers import guesses, shapes, turns
from tailcut.tools.readers.columns import Columns, Hints, role_of, unit_of
from tailcut.tools.readers.entries import FROM_A_CACHE, OF_FLEX, Entries, Entry
from tailcut.tools.readers.nested import paths_in, rows_in
from tailcut.tools.readers.prompts import Row
from tailcut.tools.readers.records import read_records
from tailcut.tools.readers.report import Report
from tailcut.tools.readers.services import EVERY, check_one_service, is_wanted
from tailcut.tools.readers.times import Clock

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
        self._shape = shapes.UNKNOWN
        self._redacted = 0
        self._remarks: list[str] = []
        with self._naming_the_file():
            self._read(needs_answers)
            self._columns.check_given()
        if guesses.ends_in_totals(self.entries):
            self.report.left_out["of totals"] += 1
            self.entries.pop()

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
            shape = shapes.shape_with(tuple(record))
            if shape.is_for_the_simulator:
                raise HoldsSessionsError(
                    "it holds sessions, which have no text and no times: use simulate or plan"
                )
            if left_out_as := shape.left_out_as(record):
                self.report.left_out[left_out_as] += 1
                continue
            if shape is not self._shape and self._shape is shapes.UNKNOWN:
                self._shape = shape
                self._columns.assume(shape.columns)
            try:
                self._columns.shown = self._columns.shown or list(paths_in(record))
                for row in rows_in(record, line, self._columns):
                    self.entries += list(entries.of(line, row, splits=needs_answers))
            except (ValueError, RequestError) as error:
                self.report.add(line, error)
            except (AttributeError, TypeError, KeyError, RecursionError):
                self.report.add(line, "its messages, request or response do not have the usual shape")
        self._redacted = entries.redacted or guesses.drop_a_placeholder(self.entries)
        if self._redacted:
            self._remarks.append(f"the text of {self._redacted:,} is redacted")
        if not self.has_text:
            self._columns.used.pop("prompt", None)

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
        """A collection of prompts, with text and no times, is often from several models on purpose."""
        served = [entry.models for entry in self.entries if entry.logged or not entry.left_out_as]
        is_a_collection = self.has_text and not any(entry.time for entry in self.entries)
        chosen = self._hints.service or (EVERY if is_a_collection else None)
        with self._naming_the_file():
            check_one_service(served, chosen)
        if (count := len({names[0] for names in served if names and is_wanted(names, chosen)})) > 1:
            self._remarks.append(f"{count:,} models, read as one")
        kept = [entry for entry in self.entries if is_wanted(entry.models, self._hints.service)]
        if others := len(self.entries) - len(kept):
            self.report.left_out["of other models"] += others
        self.entries = kept

    def answered(self) -> list[Entry]:
        """The standard requests that got an answer, with its length."""
        self.keep_one_service()
        self.report.left_out.update(filter(None, (entry.left_out_as for entry in self.entries)))
        kept = [entry for entry in self.entries if not entry.left_out_as]
        return self.having(
            kept, lambda e: e.output_tokens, "output_tokens, usage or response", "output_tokens", "response"
        )

    def reached_an_engine(self) -> list[Entry]:
        """The standard requests that no gateway's cache answered, even those that failed."""
        others = OF_FLEX, FROM_A_CACHE
        self.report.left_out.update(
            why for entry in self.entries if (why := entry.left_out_as) in others and why
        )
        return [entry for entry in self.entries if entry.left_out_as not in others]

    def with_text(self, entries: Sequence[Entry]) -> list[Entry]:
        if self._redacted and not self.has_text:
            raise InputError(
                f"{self.report.path}: its prompts are redacted, and this command needs their text"
            )
        return self.having(entries, lambda entry: entry.row, "messages or prompt", "prompt", "request")

    def timed(self, entries: Sequence[Entry]) -> list[Entry]:
        """Sorts entries by time, and sets `at_s` from the first. If you call `sized`, do so before this."""
        later_turns = [entry for entry in entries if entry.follows]
        entries = self.having([e for e in entries if not e.follows], lambda entry: entry.time, "time", "time")
        kept = []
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
        first = min(entry.at_s for entry in kept)
        for entry in kept:
            entry.at_s = (entry.at_s - first) * unit_s
        kept += (timed_turns := turns.timed_after(kept, later_turns))
        if untimed := len(later_turns) - len(timed_turns):
            self.report.left_out["of sessions with no time"] += untimed
        kept.sort(key=lambda entry: entry.at_s)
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

    def _declared_unit(self, entries: Sequence[Entry]) -> str | None:
        """The unit of time that the column's name gives, or that the format does. A trace that names
        blocks and has whole numbers for times is taken to be of Mooncake's kind."""
        if unit := unit_of(self._columns.used["time"]):
            return unit
        if self._shape.time_unit and "time" not in self._hints.columns and entries[0].at_s < 1e9:
            return self._shape.time_unit
        is_whole = all(entry.at_s.is_integer() for entry in entries) and entries[0].at_s < 1e9
        if "blocks" in self._columns.used and is_whole:
            if self.block_tokens not in (0, self._shape.usual_block_tokens) and not self._hints.time_unit:
                raise InputError("its times could be seconds or milliseconds: give --time-unit s or ms")
            return "ms"
        return None

    def sized(self, entries: Sequence[Entry]) -> list[Entry]:
        """Returns the entries that have a prompt's length. Where they name blocks, it also finds
        `block_tokens`. A session's turns get their whole prompts."""
        kept = self.having(
            entries, lambda e: e.prompt_tokens is not None, "prompt_tokens", "prompt_tokens", "prompt"
        )
        if named := [entry for entry in kept[:_ROWS_TO_JUDGE_BLOCKS] if entry.block_ids]:
            with self._naming_the_file():
                self.block_tokens = (
                    self._hints.block_tokens
                    or named[0].block_tokens
                    or guesses.block_tokens(named, self._shape.usual_block_tokens)
                )
        block_tokens, by_format = self.block_tokens or turns.BLOCK_TOKENS, self._shape.adds_to_history
        with self._naming_the_file():
            joined = turns.join(kept, self._hints.turns, block_tokens, by_format=by_format)
        if joined:
            self.block_tokens = block_tokens
            self._remarks.append(joined)
        elif by_format:  # then it only looks like that format
            self._shape = shapes.UNKNOWN
        return kept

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
        facts += self._remarks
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
    if not labelled:
        traffic.keep_one_service()
    entries = traffic.with_text(traffic.answered() if labelled else traffic.reached_an_engine())
    return [entry.row for entry in entries if entry.row], traffic.describe(entries)


def read_arrivals(path: Path, hints: Hints | None = None) -> tuple[list[float], Report]:
    """When requests came, whatever became of them."""
    traffic = Traffic(path, hints)
    traffic.keep_one_service()
    entries = traffic.reached_an_engine()
    needs_sizes = any(entry.block_ids or entry.delay_s is not None for entry in entries)
    entries = traffic.timed(traffic.sized(entries) if needs_sizes else entries)
    return [entry.at_s for entry in entries], traffic.describe(entries)
