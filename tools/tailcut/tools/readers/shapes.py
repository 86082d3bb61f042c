"""The known formats of other tools, which `shapes.yaml` lists."""

import functools
from importlib import resources

import msgspec
import yaml

from tailcut.tools.readers.columns import plain_name
from tailcut.tools.readers.nested import Record, value_at


class LeftOut(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Records that are no served request."""

    called: str = msgspec.field(name="as")
    column: str = ""
    """With none, it is every record of the shape."""
    values: tuple[str, ...] = ()
    """One in lower case matches any case."""
    unless: tuple[str, ...] = ()
    """If given, it is every value but these."""

    def applies_to(self, record: Record) -> bool:
        if not self.column:
            return True
        text = "" if (value := value_at(record, self.column)) is None else str(value).strip()
        if self.unless:
            return bool(text) and text not in self.unless
        return text in self.values or text.lower() in self.values


class Shape(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """What a format means, where its records do not say so themselves."""

    name: str = ""
    marks: tuple[str, ...] = ()
    """Columns by which it is known."""
    columns: dict[str, str] = {}
    """By role, as `--column` would give them."""
    time_unit: str | None = None
    usual_block_tokens: int = 512
    """It is taken where several sizes would fit. The default is Mooncake's."""
    adds_to_history: bool = False
    """A row of a session has only its turn's new tokens."""
    is_for_the_simulator: bool = False
    """A record is a whole session, which `traffic/sessions.py` reads."""
    left_out: tuple[LeftOut, ...] = ()

    def left_out_as(self, record: Record) -> str | None:
        return next((rule.called for rule in self.left_out if rule.applies_to(record)), None)


UNKNOWN = Shape()


@functools.cache
def _known() -> list[Shape]:
    text = resources.files(__package__).joinpath("shapes.yaml").read_text(encoding="utf-8")
    return msgspec.convert(yaml.safe_load(text), list[Shape])


@functools.lru_cache(256)
def shape_with(columns: tuple[str, ...]) -> Shape:
    present = set(map(plain_name, columns))
    return next((shape for shape in _known() if present.issuperset(map(plain_name, shape.marks))), UNKNOWN)
