"""Which targets may answer a request."""

from collections.abc import Collection, Mapping

from tailcut.core.endings import Ending, RequestError
from tailcut.core.spec.routing import RouterConfig
from tailcut.core.target import Target
from tailcut.router.admit.routes import Route


def check_listed(model: str | None, listed: Collection[str]) -> None:
    """While nothing is listed, no worker has answered yet, and the request may wait for one."""
    if model and listed and model not in listed:
        raise RequestError(
            Ending.NOT_FOUND, f"no model {model[:200]!r} here; this serves {', '.join(listed)}"
        )


def targets_for(
    config: RouterConfig, model: str | None, route: Route, headers: Mapping[str, str]
) -> set[Target]:
    """More than one lets the predicted length choose between the service's model and a smaller one."""
    smaller = {pool.target for pool in config.pools} - {config.target}
    if named := {target for target in smaller if target.weights == model}:
        return named
    declined = headers.get("x-tailcut-exact-model", "").lower() in ("1", "true")
    # Embeddings and token ids mean nothing under another model.
    takes_any = route.generates and route.is_read_exactly
    return {config.target, *smaller} if takes_any and not declined else {config.target}
