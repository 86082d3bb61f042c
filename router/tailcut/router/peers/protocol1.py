"""The first release's protocol, so that its routers share a queue with today's during an upgrade.

A message is an array that begins with its name. A pool is its place in the list of pools, and the service's
own model is the empty string. Those routers break on any field, message or refusal that they do not know.
"""

from typing import Any

import msgspec

from tailcut.core.spec.routing import RouterConfig
from tailcut.router.peers import messages
from tailcut.router.peers.messages import Message

_REFUSALS = ("full", "late", "timed out", "outage")
_LOWEST_PRIORITY = (1 << 31) - 1
_TICKET = {
    "predicted": "predicted",
    "p90": "p90",
    "prompt_tokens": "prompt_tokens",
    "priority": "priority",
    "choices": "width",
    "max_tokens": "max_tokens",
    "prefix": "prefix",
    "zone": "zone",
    "tenant": "tenant",
    "deadline_s": "deadline_s",
    "continuable": "movable",
    "home_only": "moved",
    "requeued": "admitted",
    "avoid": "avoid",
}
"""Each field of `Submit`, with its name in this protocol."""


class Protocol1:
    """Translates to and from today's messages."""

    def __init__(self, config: RouterConfig, hello: bytes) -> None:
        self._pools = [pool.name for pool in config.pools]
        self._own = config.target.weights
        self._hello = hello

    def encode(self, message: Message) -> bytes | None:
        """None for a message that those routers must not be sent."""
        said: list[Any]
        match message:
            case messages.Beat():
                return self._hello
            case messages.Submit():
                ticket = {theirs: getattr(message, ours) for ours, theirs in _TICKET.items()}
                if message.flex:  # the nearest that such a leader knows
                    ticket["priority"] = _LOWEST_PRIORITY
                ticket["home"] = self._pools.index(message.home)
                ticket["model"] = "" if message.weights == self._own else message.weights
                ticket["movable"] = message.continuable and not (ticket["model"] or message.home_only)
                said = ["Submit", message.number, message.age_s, ticket, message.running_on]
            case messages.Prefilled():
                said = ["Prefilled", message.number]
            case messages.Finish():
                said = ["Finish", message.number, message.tokens]
            case messages.Granted():
                said = ["Granted", message.number, message.url, self._pools.index(message.pool)]
            case messages.Refused():
                said = ["Refused", message.number, message.reason if message.reason in _REFUSALS else "full"]
            case messages.Recalled():
                said = ["Move", message.number]
            case messages.Suspect():
                said = ["Suspect", message.url]
            case _:
                return None
        return msgspec.msgpack.encode(said)

    def decode(self, data: bytes) -> Message:
        match msgspec.msgpack.decode(data):
            case ["Submit", number, age_s, ticket, running_on]:
                fields = {ours: ticket[theirs] for ours, theirs in _TICKET.items()}
                fields |= {"kind": "submit", "number": number, "age_s": age_s, "running_on": running_on}
                fields |= {"home": self._pools[ticket["home"]], "weights": ticket["model"] or self._own}
                return msgspec.convert(fields, messages.Submit)
            case ["Prefilled", number]:
                return messages.Prefilled(number)
            case ["Finish", number, tokens]:
                return messages.Finish(number, tokens)
            case ["Granted", number, url, pool]:
                return messages.Granted(number, url, self._pools[pool])
            case ["Refused", number, reason]:
                return messages.Refused(number, reason)
            case ["Move", number]:
                return messages.Recalled(number)
            case ["Suspect", url]:
                return messages.Suspect(url)
        return messages.Beat()
