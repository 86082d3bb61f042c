"""Picks the requests of one model. Models differ in speed and in length, so several are not read as one."""

from collections import Counter
from collections.abc import Iterable

from tailcut.core.errors import InputError
from tailcut.tools.readers.report import printable

EVERY = "all"
"""Given for `--service`, it reads them as one after all."""
_SHOWN = 10

Names = tuple[str, ...]
"""What one request's model is called: its usual name first. It is empty where a file does not say."""


def names_of(*given: object) -> Names:
    """A name such as hosted_vllm/chat-8b also goes by its last part."""
    full = [name for each in given if isinstance(each, str) and (name := each.strip(" -"))]
    return tuple(dict.fromkeys([*full, *(name.rpartition("/")[2] or name for name in full)]))


def check_one_service(requests: Iterable[Names], chosen: str | None) -> None:
    """Raises InputError, unless there is only one or the user has chosen."""
    named = Counter(filter(None, requests))
    counts = Counter[str]()
    for names, count in named.items():
        counts[names[0]] += count
    if chosen == EVERY or any(chosen in names for names in named) or (chosen is None and len(counts) <= 1):
        return
    listed = [f"{name[:60]} ({counts[name]:,})" for name in sorted(counts)]
    there = printable(", ".join(listed[:_SHOWN])) + ", and more" * (len(listed) > _SHOWN)
    raise InputError(
        f"its models, with their requests, are: {there or 'none by name'}. "
        f"Give one of them with --service, or --service {EVERY}"
    )


def is_wanted(names: Names, chosen: str | None) -> bool:
    return chosen in (None, EVERY) or not names or chosen in names
