"""What the parts of a spec are made of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator
from pydantic.alias_generators import to_camel

MODEL_ID = r"^[^-\s]\S*$"
"""A hub id or a path, which an engine would not take for a flag."""
DURATION = r"^[0-9]+(\.[0-9]+)?(ms|s|m|h)$"
Duration = Annotated[str, Field(pattern=DURATION, max_length=12)]
GIB = 1 << 30
_QUANTITY = r"^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([numkMGTPE]|[KMGTPE]i|[eE][+-]?[0-9]+)?$"
_MULTIPLES: dict[str, float] = {"n": 1e-9, "u": 1e-6, "m": 1e-3, "": 1}
_MULTIPLES |= {prefix: 1000**power for power, prefix in enumerate("kMGTPE", 1)}
_MULTIPLES |= {f"{prefix}i": 1024**power for power, prefix in enumerate("KMGTPE", 1)}
Quantity = Annotated[
    str,
    Field(pattern=_QUANTITY, max_length=32),
    BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value),
    # With no type, since the API server has none for a string or any number.
    WithJsonSchema({"x-kubernetes-preserve-unknown-fields": True, "pattern": _QUANTITY}),
]


def bytes_in(quantity: str) -> int:
    number = quantity.rstrip("numkKMGTPEi")
    if (count := float(number) * _MULTIPLES[quantity[len(number) :]]) >= 2**63:
        raise ValueError(f"the quantity {quantity} is too large")
    return int(count)


def seconds(duration: str) -> float:
    number = duration.rstrip("msh")
    return float(number) * {"ms": 0.001, "s": 1, "m": 60, "h": 3600}[duration[len(number) :]]


@dataclass(frozen=True)
class Rule:
    """One rule across fields, stated for the API server (CEL) and for files (Python)."""

    message: str
    cel: str
    holds: Callable[[Any], bool]


class Section(BaseModel):
    """A part of a spec. It refuses unknown fields, and checks its rules."""

    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", use_attribute_docstrings=True)
    rules: ClassVar[tuple[Rule, ...]] = ()

    @model_validator(mode="after")
    def _check_rules(self) -> Self:
        for rule in self.rules:
            if not rule.holds(self):
                raise ValueError(rule.message)
        return self
