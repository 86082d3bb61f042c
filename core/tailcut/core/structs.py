"""A protobuf Struct as JSON values."""

from typing import Any

from google.protobuf import json_format, struct_pb2


def _with_integers(value: Any) -> Any:
    """A Struct has only doubles, and engines refuse 5.0 where they want 5."""
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_integers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def from_struct(struct: struct_pb2.Struct) -> dict[str, Any]:
    return dict(_with_integers(json_format.MessageToDict(struct))) if struct.fields else {}
