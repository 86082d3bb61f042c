"""The manifests of a service's children, as pure functions of its spec."""
