"""The file of clients' API keys. No error here may quote a key."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import Field, ValidationError

from tailcut.core.errors import InputError
from tailcut.core.spec.section import Section


class Key(Section):
    """One client's key, its tenant, and its limits."""

    key: str = Field(pattern=r"^[!-~]{8,512}$", repr=False)
    tenant: str = Field(pattern=r"^[A-Za-z0-9_.@-]{1,63}$")
    highest_priority: int = 0
    max_concurrent: int | None = Field(None, ge=1)
    requests_per_minute: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    service_tier: Literal["flex"] | None = None
    models: list[str] | None = Field(None, min_length=1)


class _File(Section):
    keys: list[Key]


_FIELDS = {"keys", *(field.alias for field in Key.model_fields.values())}


class _Loader(yaml.SafeLoader):
    """YAML would let a second `keys:` replace the first in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for name in (name for name, _ in node.value if isinstance(name, yaml.ScalarNode)):
            if name.value in seen:
                field = name.value if name.value in _FIELDS else "a field"
                raise InputError(f"{field} is given a second time at line {name.start_mark.line + 1}")
            seen.add(name.value)
        return super().construct_mapping(node, deep)


def parse_keys(text: str, path: Path) -> list[Key]:
    try:
        keys = _File.model_validate(yaml.load(text, _Loader)).keys
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise InputError(
            f"{path} is not valid YAML" + (f" at line {mark.line + 1}" if mark else "")
        ) from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(
            str(part) if part in _FIELDS or isinstance(part, int) else "?" for part in first["loc"]
        )
        if first["type"] == "string_type":
            raise InputError(f"{path}: {where} reads as a number or a date: put it in quotes") from None
        fields = ", ".join(str(field.alias) for field in Key.model_fields.values())
        raise InputError(
            f"{path}: {where or 'the file'}: {first['msg']} (it needs a list `keys` with: {fields})"
        ) from None
    except (ValueError, RecursionError):
        raise InputError(
            f"{path}: a value reads as a number or a date, and is none: put it in quotes"
        ) from None
    if len({key.key for key in keys}) < len(keys):
        raise InputError(f"{path}: the same key is listed twice")
    return keys
