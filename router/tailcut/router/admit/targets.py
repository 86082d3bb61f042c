"""Which targets may answer a request."""

from collections.abc import Mapping

from tailcut.core.spec.routing import RouterConfig
from tailcut.core.target import Target
from tailcut.router.admit.routes import Route


def targets_for(config: RouterConfig, named: Target, route: Route, headers: Mapping[str, str]) -> set[Target]:
    """More than one lets the predicted length choose between the service's model and a smaller one."""
    declined = headers.get("x-tailcut-exact-model", "").lower() in ("1", "true")
    # Embeddings and token ids mean nothing under another model.
    takes_any = route.generates and route.is_read_exactly
    if named == config.target and takes_any and not declined:
        return {pool.target for pool in config.pools}
    return {named}
