"""Makes flat rows of a record that has nested fields, a list of requests, or parallel arrays."""

from collections.abc import Iterable, Iterator
from typing import Any

from tailcut.tools.readers.answers import unpacked
from tailcut.tools.readers.columns import Columns, plain_name

Record = dict[str, Any]
_LISTS_OF_REQUESTS = ("requests", "turns")
_DEEPEST_SHOWN = 3


def is_table(value: Any) -> bool:
    """Whether this is a list of records, and not the `data` of an embeddings reply."""
    return isinstance(value, list) and all(
        isinstance(each, dict) and "embedding" not in each for each in value
    )


def value_at(value: Any, path: str) -> Any:
    """Follows a path such as `usage.input`, or returns None. A name may itself contain dots.

    In a list, a number picks one item, and a name gives that field of every item.
    """
    value = unpacked(value)
    if isinstance(value, list):
        index, _, rest = path.partition(".")
        if not index.isdecimal():
            return [value_at(each, path) for each in value]
        item = value[int(index)] if int(index) < len(value) else None
        return value_at(item, rest) if rest else item
    if not isinstance(value, dict):
        return None
    names, words = {plain_name(name): name for name in value}, path.split(".")
    for count in range(len(words), 0, -1):
        if name := names.get(plain_name("".join(words[:count]))):
            return value_at(value[name], ".".join(words[count:])) if words[count:] else value[name]
    return None


def paths_in(record: Record, depth: int = _DEEPEST_SHOWN) -> Iterator[str]:
    """Those that `value_at` could follow, for a message that lists a file's columns."""
    for name, value in record.items():
        inner = value[0] if value and is_table(value) else value
        if isinstance(inner, dict) and inner and depth > 1:
            yield from (f"{name}.{path}" for path in paths_in(inner, depth - 1))
        else:
            yield name


def _with_paths(record: Record, paths: Iterable[str]) -> Record:
    found = {path: value for path in paths if (value := value_at(record, path)) is not None}
    return record | found if found else record


def _side_by_side(record: Record, count: int) -> Iterator[Record]:
    """Values that are no list belong to every row. Lists of another length belong to none."""
    common = {name: value for name, value in record.items() if not isinstance(value, list)}
    arrays = {name: each for name, each in record.items() if isinstance(each, list) and len(each) == count}
    for values in zip(*arrays.values(), strict=True):
        yield common | dict(zip(arrays, values, strict=True))


def rows_in(record: Record, columns: Columns) -> Iterator[Record]:
    """Each nested field that `columns` wants becomes a column, whose name is its path. Raises ValueError."""
    for name in _LISTS_OF_REQUESTS:
        if record.get(name) and is_table(record[name]):
            common = {other: value for other, value in record.items() if other != name}
            for inner in record[name]:
                yield _with_paths(common | {name: inner} | inner, columns.paths) | {name: None}
            return
    record = _with_paths(record, columns.paths)
    lengths = {name: len(record[name]) for name in columns.of_numbers(record) if type(record[name]) is list}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"its arrays differ in length: {lengths}")
    yield from _side_by_side(record, max(lengths.values())) if lengths else [record]
