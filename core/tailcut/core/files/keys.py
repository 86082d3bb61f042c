"""The file of clients' API keys. No error here may quote a key."""

from pathlib import Path
from typing import Literal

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


class _File(Section):
    keys: list[Key]


_FIELDS = {"keys", *(field.alias for field in Key.model_fields.values())}


def parse_keys(text: str, path: Path) -> list[Key]:
    try:
        keys = _File.model_validate(yaml.safe_load(text)).keys
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise InputError(
            f"{path} is not valid YAML" + (f" at line {mark.line + 1}" if mark else "")
        ) from None
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(
            str(part) if part in _FIELDS or isinstance(part, int) else "?" for part in first["loc"]
        )
        fields = ", ".join(str(field.alias) for field in Key.model_fields.values())
        raise InputError(
            f"{path}: {where or 'the file'}: {first['msg']} (it needs a list `keys` with: {fields})"
        ) from None
    if len({key.key for key in keys}) < len(keys):
        raise InputError(f"{path}: the same key is listed twice")
    return keys
