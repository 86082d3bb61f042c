"""A file's column of times, as seconds. What is not certain is refused, or said."""

import contextlib
import math
import re
import statistics
import unicodedata
from collections.abc import Sequence
from datetime import UTC, datetime

from dateutil import parser as dates

from tailcut.core.errors import InputError
from tailcut.tools.readers.columns import SECONDS_IN, Hints

_DAY_AND_MONTH = re.compile(r"(\d\d?)[/.-](\d\d?)[/.-]\d{2,4}\b")
_TIME_OF_DAY = re.compile(r"(?:(\d{1,6}):)?(\d\d?):(\d\d)([.,]\d+)?")
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_SPACED = re.compile(r"[1-9]\d{0,2}( \d{3})+([.,]\d+)?")
_ROUNDED = re.compile(r"\d[.,]\d{1,5}E\+(09|1\d)")
_SINCE_1970_S = 1e9
_IMPLAUSIBLE_GAP_S = 30
_ENOUGH_TO_JUDGE = 20


class Clock:
    """Reads one column of times. Give it all of them first, since one may settle how the others are read."""

    def __init__(self, texts: Sequence[str], hints: Hints) -> None:
        self._hints = hints
        days = {(int(found[1]), int(found[2])) for text in texts if (found := _DAY_AND_MONTH.match(text))}
        self._is_day_first = (
            any(day > 12 for day, _ in days) if hints.is_day_first is None else hints.is_day_first
        )
        if hints.is_day_first is None and len(days) > 1 and max(map(max, days)) <= 12:
            raise InputError("its dates could be day-first or month-first: give --day-first or --month-first")
        commas = [text for text in texts if "," in text and re.fullmatch(r"[\d,.]+", text)]
        self._has_groups = bool(commas) and all(map(_GROUPED.fullmatch, commas))
        if self._has_groups and all(text.count(",") == 1 and "." not in text for text in commas):
            if len(commas) == len(texts) or any(text.isdecimal() and len(text) > 3 for text in texts):
                self._has_groups = False
            elif not any("." in text for text in texts):
                raise InputError(
                    f"the comma in the time {commas[0]} could group digits or end the seconds: remove it"
                )
        self._wraps = 0
        self._before = 0.0
        self.kinds: set[str] = set()

    def seconds(self, text: str) -> float:
        """Returns a date as seconds, and a number in its own unit. It raises ValueError for anything else."""
        if _ROUNDED.fullmatch(text):
            raise InputError(
                f"a spreadsheet has rounded its times, as in {text}: export them with every digit"
            )
        text = text if text.isascii() else unicodedata.normalize("NFKC", text)
        if _SPACED.fullmatch(text):
            text = text.replace(" ", "")
        with contextlib.suppress(ValueError):
            if math.isfinite(number := float(text.replace(",", "" if self._has_groups else "."))):
                self.kinds.add("numbers")
                return number
        if found := _TIME_OF_DAY.fullmatch(text):
            return self._without_date(found)
        try:
            if ":" not in text:
                raise ValueError
            try:
                moment = datetime.fromisoformat(text)
            except ValueError:
                moment = dates.parse(
                    text.replace(" @ ", " "), dayfirst=self._is_day_first and not re.match(r"\d{4}", text)
                )
            seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        except (ValueError, ArithmeticError):
            raise ValueError(f"{text[:40]!r} is neither a number nor a date with a time") from None
        self.kinds.add("dates")
        return seconds

    def _without_date(self, found: re.Match[str]) -> float:
        """Reads minutes and seconds, as spreadsheets show a time. A long step back means that an hour has
        passed."""
        if not (found[1] or found[4] or self._hints.time_unit == "s"):
            raise InputError(
                f"{found[0]} could be hours or minutes: add the seconds, or give --time-unit s for minutes"
            )
        period_s = 86_400 if found[1] else 3600
        seconds = (
            3600 * int(found[1] or 0)
            + 60 * int(found[2])
            + float(found[3] + (found[4] or "").replace(",", "."))
        )
        if abs(step_s := seconds - self._before) > period_s / 2 and self.kinds:
            self._wraps += -1 if step_s > 0 else 1
        self._before = seconds
        self.kinds.add("times of day" if found[1] else "minutes and seconds")
        return seconds + self._wraps * period_s

    def unit(self, values: Sequence[float], declared: str | None) -> tuple[float, str]:
        """Returns the seconds in one unit of `values`, and how that was decided. `declared` is the unit that
        the column's name or a known format implies."""
        if len(self.kinds) > 1:
            raise InputError(f"its times mix {' and '.join(sorted(self.kinds))}: write them in one way")
        if self.kinds != {"numbers"}:
            return 1.0, next(iter(self.kinds))
        if given := self._hints.time_unit:
            return SECONDS_IN[given], given
        typical = statistics.median(values)
        for unit, seconds in SECONDS_IN.items():
            if _SINCE_1970_S <= typical * seconds < 3 * _SINCE_1970_S and declared in (None, unit):
                return seconds, f"{unit} since 1970"
        if declared in SECONDS_IN:
            return SECONDS_IN[declared], declared
        span = max(values) - min(values)
        if len(values) >= _ENOUGH_TO_JUDGE and span > _IMPLAUSIBLE_GAP_S * len(values):
            raise InputError(
                f"as seconds, its times are {span / len(values):.0f} s apart: "
                "give --time-unit s, ms, us or ns"
            )
        if 40_000 < typical < 60_000 and span < 30 and not float(typical).is_integer():
            raise InputError(
                "its times look like a spreadsheet's days: format them as dates, or give --time-unit s"
            )
        return 1.0, "taken as s; see --time-unit"
