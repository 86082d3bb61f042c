"""The file of clients' API keys. No error here may quote a key."""

import contextlib
import re
from collections import Counter
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import Field, ValidationError
from pydantic_core import ErrorDetails

from tailcut.core.errors import InputError
from tailcut.core.spec.objective import Objective
from tailcut.core.spec.section import Section

_NAME = r"^[A-Za-z0-9_.@-]{1,63}$"


class Key(Section):
    """One client's key, its tenant, and its limits."""

    key: str = Field(pattern=r"^[!-~]{8,512}$", repr=False)
    tenant: str = Field(pattern=_NAME)
    highest_priority: int = 0
    max_concurrent: int | None = Field(None, ge=1)
    requests_per_minute: int | None = Field(None, ge=1)
    tokens_per_minute: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    service_tier: Literal["flex"] | None = None
    models: list[str] | None = Field(None, min_length=1)
    cache_group: str | None = Field(None, pattern=_NAME)
    objective: Objective | None = None


class _File(Section):
    keys: list[Key]


_FIELDS = {"keys", *(field.alias for section in (Key, Objective) for field in section.model_fields.values())}
_looks_like_a_field = re.compile(r"[A-Za-z][a-z]{1,11}([A-Z_][a-z]{1,11}){0,3}|(max|cache)-[a-z]+").fullmatch
_comment = re.compile(r"(^|\s)#.*", re.MULTILINE)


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


def _shown(part: int | str, value: object, document: Any) -> str:
    """One step of the way to an error. A key may have been typed where a field's name belongs, so an unknown
    name is shown only if it looks like a field and has a value."""
    if isinstance(part, int) or part in _FIELDS:
        return str(part)
    is_beside_keys = any(isinstance(entry, dict) and "key" in entry for entry in _entries(document) or ())
    is_a_field = _looks_like_a_field(part) and value is not None
    return part if is_a_field and is_beside_keys and part not in _strings(document) else "?"


def _entries(document: Any) -> list[Any] | None:
    entries = document.get("keys") if isinstance(document, dict) else None
    return entries if isinstance(entries, list) else None


def _strings(document: Any) -> list[Any]:
    return [entry.get("key") for entry in _entries(document) or () if isinstance(entry, dict)]


def _about_an_objective(error: ErrorDetails) -> str:
    if error["type"] in ("string_type", "string_pattern_mismatch", "string_too_long"):
        return "it must be a duration, such as 250ms or 10s"
    fields = ", ".join(str(field.alias) for field in Objective.model_fields.values())
    return f"{error['msg'].removeprefix('Value error, ')} (an objective has the fields: {fields})"


def parse_keys(text: str, path: Path) -> list[Key]:
    document = None
    try:
        document = yaml.load(text, _Loader)
        keys = _File.model_validate(document).keys
    except yaml.reader.ReaderError:
        raise InputError(f"{path} has a character that YAML does not allow: save it as UTF-8") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise InputError(
            f"{path} is not valid YAML" + (f" at line {mark.line + 1}" if mark else "")
        ) from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(_shown(part, first["input"], document) for part in first["loc"])
        if first["type"] == "extra_forbidden":
            first["msg"] = "there is no such field"
        if first["type"] == "string_type" and first["input"] is None:
            raise InputError(f"{path}: {where} is empty") from None
        if "objective" in first["loc"]:
            raise InputError(f"{path}: {where}: {_about_an_objective(first)}") from None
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


def still_standing(text: str, earlier: Iterable[Key]) -> list[Key]:
    """The keys that work while a file has a mistake in it.

    A mistake must neither lock everybody out, nor keep a revoked key alive. So each good entry counts, and a
    key whose entry is bad stays as it was. Where not even the entries can be told apart, a key stays as long
    as the file has it outside a comment.
    """
    document = None
    with contextlib.suppress(yaml.YAMLError, InputError, ValueError, RecursionError):
        document = yaml.load(text, _Loader)
    if (entries := _entries(document)) is None:
        words = _comment.sub("", text)
        return [key for key in earlier if re.search(rf"(?<![\w-]){re.escape(key.key)}(?![\w-])", words)]
    listed = Counter(map(str, _strings(document)))
    standing = {key.key: key for key in earlier if key.key in listed}
    for entry in entries:
        with contextlib.suppress(ValidationError):
            if listed[(key := Key.model_validate(entry)).key] == 1:
                standing[key.key] = key
    return list(standing.values())
