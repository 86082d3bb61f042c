"""The services of one router, and which of them a request names."""

from tailcut.core.endings import Ending, RequestError
from tailcut.core.files.keys import Key
from tailcut.router.admit.access import Access
from tailcut.router.fleet.catalog import Card
from tailcut.router.request.service import Revision, Service

_MOST_NAMES_IN_AN_ERROR = 20


class Directory:
    """Of two services that list one name, the earlier has it."""

    def __init__(self) -> None:
        self.services: list[Service] = []

    @property
    def revisions(self) -> list[Revision]:
        return [revision for service in self.services for revision in service.revisions]

    def cards(self, key: Key | None = None) -> dict[str, Card]:
        """By name, those that `key` may call."""
        cards: dict[str, Card] = {}
        for service in self.services:
            cards |= {
                n: card for n, card in service.cards.items() if n not in cards and Access.may_call(key, n)
            }
        return cards

    def default_name(self, key: Key | None) -> str:
        """For a request that names no model. Empty where it would be a guess, or nothing is listed yet."""
        allowed = [[name for name in each.cards if Access.may_call(key, name)] for each in self.services]
        firsts = [names[0] for names in allowed if names]
        return firsts[0] if len(firsts) == 1 else ""

    def find(self, called: str | None, key: Key | None) -> tuple[Service, str]:
        """The service, and the name that it is called by."""
        name = called or self.default_name(key)
        if name and not Access.may_call(key, name):
            raise RequestError(
                Ending.FORBIDDEN, f"this key may not call {name[:200]!r}; {self._choices(key)}"
            )
        for service in self.services if name else ():
            if service.lists(name):
                return service, name
        if len(self.services) == 1 and not self.services[0].cards:
            return self.services[0], name  # no worker has answered yet, and the request may wait for one
        if not name:
            raise RequestError(Ending.INVALID, f"model is required; {self._choices(key)}")
        raise RequestError(Ending.NOT_FOUND, f"no model {name[:200]!r} here; {self._choices(key)}")

    def _choices(self, key: Key | None) -> str:
        names = list(self.cards(key))
        more = " and more" * (len(names) > _MOST_NAMES_IN_AN_ERROR)
        return f"this serves {', '.join(names[:_MOST_NAMES_IN_AN_ERROR]) or 'none'}{more}"
