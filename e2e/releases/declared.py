"""Prints what the Tailcut on PYTHONPATH declares, a line each: proto fields, client names and flags."""

import dataclasses
import inspect

import typer.main

import tailcut.client
from tailcut.cli.main import app
from tailcut.v1 import inference_pb2


def proto():
    for message in inference_pb2.DESCRIPTOR.message_types_by_name.values():
        for field in message.fields:
            kind = field.message_type.full_name if field.message_type else field.type
            yield f"proto {field.full_name} = {field.number}, {kind}, repeated {field.is_repeated}"
    for service in inference_pb2.DESCRIPTOR.services_by_name.values():
        for method in service.methods:
            types = f"{method.input_type.name} -> {method.output_type.name}"
            yield f"proto {method.full_name}: {types}, streamed {method.server_streaming}"


def client():
    for name in tailcut.client.__all__:
        exported = getattr(tailcut.client, name)
        yield f"client {name}"
        fields = dataclasses.fields(exported) if dataclasses.is_dataclass(exported) else ()
        yield from (f"client {name} field {at}: {field.name}" for at, field in enumerate(fields))
        yield from (f"client {name}.{key}" for key in getattr(exported, "__annotations__", ()))
        for member, function in inspect.getmembers(exported, inspect.isfunction):
            if member.startswith("__") or not member.startswith("_"):
                for at, parameter in enumerate(inspect.signature(function).parameters.values()):
                    place = at if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else "keyword"
                    yield f"client {name}.{member} takes {parameter.name} at {place}"


def commands(command, path):
    yield f"command {path}"
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    yield from (f"command {path} argument {at}" for at in range(len(arguments)))
    for option in [each for each in command.params if each not in arguments]:
        yield from (f"command {path} {flag}" for flag in (*option.opts, *option.secondary_opts))
        if not option.required:
            yield f"command {path} works without {option.opts[0]}"
    for name, inner in getattr(command, "commands", {}).items():
        if not inner.hidden:
            yield from commands(inner, f"{path} {name}")


print(*proto(), *client(), *commands(typer.main.get_command(app), "tailcut"), sep="\n")
