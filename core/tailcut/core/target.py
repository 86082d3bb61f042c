"""What a request's `model` resolves to."""

from typing import NamedTuple


class Target(NamedTuple):
    """What must answer a request. A request runs only on a replica that lists its target."""

    weights: str
    """By the name that workers serve them under."""


DISCOVERED = Target("*")
"""The weights of workers that Tailcut did not start. The first worker to answer says what they are."""
