"""What a request's `model` resolves to within one revision of a service."""

from typing import NamedTuple


class Target(NamedTuple):
    """What must answer a request. A request runs only on a replica that lists its target."""

    weights: str
    """By the name that workers serve them under."""
    adapter: str = ""
    """Any further name that a worker lists, such as a LoRA's."""

    @property
    def base(self) -> "Target":
        """What a pool runs."""
        return Target(self.weights) if self.adapter else self


DISCOVERED = Target("*")
"""The weights of workers that Tailcut did not start. The workers say what they are."""
