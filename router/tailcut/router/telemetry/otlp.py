"""Reads the standard OTEL_* variables. Nothing is sent anywhere unless they ask for it."""

import importlib
import os
from importlib.metadata import version
from typing import Any, Literal

from opentelemetry.sdk.resources import OTELResourceDetector, Resource

from tailcut.core.errors import InputError


def resource() -> Resource:
    ours = {"service.name": "tailcut-router", "service.version": version("tailcut")}
    return Resource.create(ours).merge(OTELResourceDetector().detect())


def exporter(signal: Literal["TRACES", "METRICS"]) -> Any:
    def setting(name: str) -> str:
        names = f"OTEL_EXPORTER_OTLP_{signal}_{name}", f"OTEL_EXPORTER_OTLP_{name}"
        return next(filter(None, map(os.environ.get, names)), "")

    chosen = os.environ.get(f"OTEL_{signal}_EXPORTER", "").lower()
    if not ("otlp" in chosen if chosen else setting("ENDPOINT")):
        return None
    protocol = setting("PROTOCOL") or "grpc"
    if protocol not in ("grpc", "http/protobuf"):
        raise InputError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be grpc or http/protobuf, not {protocol!r}")
    module, name = ("trace", "OTLPSpanExporter") if signal == "TRACES" else ("metric", "OTLPMetricExporter")
    return getattr(
        importlib.import_module(f"opentelemetry.exporter.otlp.proto.{protocol[:4]}.{module}_exporter"), name
    )()
