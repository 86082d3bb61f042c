"""Makes flat rows of a record that has nested fields, a list of requests, or parallel arrays."""

from collections.abc import Iterable, Iterator
from typing import Any

from tailcut.tools.readers.answers import unpacked
from tailcut.tools.readers.columns import Columns, is_a_note, plain_name

Record = dict[str, Any]
_LISTS_OF_REQUESTS = ("requests", "turns")
_DEEPEST = 6


def is_table(value: Any) -> bool:
    """Whether this is a list of records, and not the `data` of an embeddings reply."""
    return isinstance(value, list) and all(
        isinstance(each, dict) and "embedding" not in each for each in value
    )


def _step(record: Record, words: list[str]) -> tuple[str | None, list[str]]:
    """The field that a path begins with, whose name may itself contain dots, and the rest of the path."""
    names = {plain_name(name): name for name in record}
    for count in range(len(words), 0, -1):
        if name := names.get(plain_name("".join(words[:count]))):
            return name, words[count:]
    return None, []


def value_at(value: Any, path: str) -> Any:
    """Follows a path such as `usage.input` or `choices.0.text`, or returns None."""
    words = path.split(".")
    while words:
        value = unpacked(value)
        if isinstance(value, list) and words[0].isdecimal() and int(words[0]) < len(value):
            value, words = value[int(words[0])], words[1:]
        elif isinstance(value, dict) and (step := _step(value, words))[0]:
            value, words = value[step[0]], step[1]
        else:
            return None
    return value


def _one_at_a_time(value: Any, words: list[str]) -> Iterator[Any]:
    """Where a path goes through a list of records, yields the value with each of them in its place."""
    value = unpacked(value) if words else value
    if words and isinstance(value, list) and not words[0].isdecimal():
        for item in value:
            yield from _one_at_a_time(item, words)
    elif words and isinstance(value, list) and (index := int(words[0])) < len(value):
        for item in _one_at_a_time(value[index], words[1:]):
            yield [*value[:index], item]
    elif words and isinstance(value, dict) and (step := _step(value, words))[0]:
        for item in _one_at_a_time(value[step[0]], step[1]):
            yield value | {step[0]: item}
    else:
        yield value


def paths_in(record: Record, depth: int = _DEEPEST, *, in_lists: bool = True) -> Iterator[str]:
    """The paths to a record's nested fields."""
    for name, value in record.items():
        inner = value[0] if in_lists and value and is_table(value) else value
        if isinstance(inner, dict) and inner and depth > 1:
            yield from (f"{name}.{path}" for path in paths_in(inner, depth - 1, in_lists=in_lists))
        else:
            yield name


def _with_paths(record: Record, paths: Iterable[str]) -> Record:
    """Where the sizes are nested, so are the model and the marks of a failure."""
    if not paths:
        return record
    notes = filter(is_a_note, paths_in(record, in_lists=False))
    return record | {
        path: value for path in (*paths, *notes) if (value := value_at(record, path)) is not None
    }


def _side_by_side(record: Record, columns: Columns) -> Iterator[Record]:
    """Values that are no list belong to every row. Lists of another length belong to none."""
    lengths = {name: len(record[name]) for name in columns.parallel_arrays(record)}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"its arrays differ in length: {lengths}")
    if not lengths:
        yield record
        return
    common = {name: value for name, value in record.items() if not isinstance(value, list)}
    count = max(lengths.values())
    arrays = {name: each for name, each in record.items() if isinstance(each, list) and len(each) == count}
    for values in zip(*arrays.values(), strict=True):
        yield common | dict(zip(arrays, values, strict=True))


def _listed_in(record: Record, name: str, line: int, columns: Columns) -> Iterator[Record]:
    """A list of turns is one session, and a time beside it is that of its first turn."""
    common = record | {name: None}
    if name == "turns" and not columns.named(common, "session"):
        common["session"] = f"{line} {id(record)}"
    for inner in record[name]:
        yield _with_paths(common | {name: inner} | inner, columns.paths) | {name: None}
        if name == "turns":
            common |= dict.fromkeys(columns.named(common, "time"))


def rows_in(record: Record, line: int, columns: Columns) -> Iterator[Record]:
    """Each nested field that `columns` wants becomes a column, whose name is its path. Raises ValueError."""
    for name in _LISTS_OF_REQUESTS:
        if record.get(name) and is_table(record[name]):
            yield from _listed_in(record, name, line, columns)
            return
    # The longest path is the one that goes through every list on the way to a request.
    words = max((path.split(".") for path in columns.paths), key=len, default=[])
    rows = [_with_paths(each, columns.paths) for each in _one_at_a_time(record, words)]
    if len(rows) > 1 and len(arrays := columns.parallel_arrays(rows[0])) == 1:
        raise ValueError(f"{arrays[0]} is an array outside the list that {'.'.join(words)} goes through")
    for row in rows:
        yield from _side_by_side(row, columns)
