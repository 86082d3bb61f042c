"""The pod that the operator would make for a spec."""

from tailcut.core.files.spec import parse_spec
from tailcut.operator.render import workersets
from tailcut.operator.render.children import Owner
from tailcut.operator.render.installation import Installation


def spec_of(model, **fields):
    return parse_spec({"model": model, "pools": [{"name": "all"}]} | fields)


def pod_of(model, **fields):
    """The first pool's pod, and its engine's container."""
    spec, owner = spec_of(model, **fields), Owner("ns", "chat", "uid")
    build = workersets.build(owner, "chat-all", spec, spec.pools[0], Installation("a", "b", "c"))
    pod = build.template["spec"]
    return pod, pod["containers"][0]
