"""Reads an InferenceService from a YAML file, with errors that name the field."""

import difflib
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from tailcut.core.errors import InputError
from tailcut.core.files.text import read_text
from tailcut.core.spec.crd import section_in
from tailcut.core.spec.section import DURATION, Section
from tailcut.core.spec.service import API_VERSION, KIND, Spec


def _nearest_field(location: tuple[int | str, ...]) -> str:
    section: type[Section] = Spec
    for part in location[:-1]:
        for field in section.model_fields.values():
            if field.alias == part:
                section = section_in(field.annotation) or section
    names = {str(field.alias).lower(): str(field.alias) for field in section.model_fields.values()}
    close = difflib.get_close_matches(str(location[-1]).lower(), names, n=1)
    return f"did you mean {names[close[0]]}?" if close else f"valid here: {', '.join(names.values())}"


def parse_spec(data: Any) -> Spec:
    try:
        return Spec.model_validate(data)
    except ValidationError as failure:
        problems = []
        for error in failure.errors():
            path = "spec" + "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in error["loc"])
            message = error["msg"].removeprefix("Value error, ")
            if error["type"] == "extra_forbidden":
                message = f"unknown field; {_nearest_field(error['loc'])}"
            elif error.get("ctx", {}).get("pattern") == DURATION:
                message = "must be a duration such as 250ms, 30s or 5m"
            problems.append(f"{path}: {message}")
        raise InputError("\n  ".join(problems)) from None


def _changed(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: _changed(base.get(key) or {}, value) if isinstance(value, dict) else value
        for key, value in changes.items()
        if value is not None
    }


def with_changes(spec: Spec, changes: dict[str, Any]) -> Spec:
    """Maps merge, and None changes nothing."""
    return parse_spec(_changed(spec.model_dump(by_alias=True, exclude_unset=True), changes))


def load_spec(path: Path) -> Spec:
    return load_service(path)[1]


def load_service(path: Path) -> tuple[str, Spec]:
    """The name and spec of the one InferenceService in `path`, which may hold other Kubernetes objects
    too."""
    try:
        documents = list(yaml.safe_load_all(read_text(path, max_bytes=1 << 20)))
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    services = [doc for doc in documents if isinstance(doc, dict) and doc.get("kind") == KIND]
    if len(services) != 1:
        raise InputError(f"{path} must hold one object with `kind: {KIND}`, and holds {len(services)}")
    if services[0].get("apiVersion") != API_VERSION:
        raise InputError(f"{path}: apiVersion must be {API_VERSION}")
    metadata = services[0].get("metadata")
    try:
        name = metadata.get("name") if isinstance(metadata, dict) else None
        return str(name or path.stem), parse_spec(services[0].get("spec") or {})
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
