"""The services of one router, and which of them a request names."""

from collections.abc import Iterator

from tailcut.core.endings import Ending, RequestError
from tailcut.core.tiers import FLEX, STANDARD
from tailcut.router.admit.access import Access, Caller
from tailcut.router.fleet.catalog import Card
from tailcut.router.request.service import Revision, Service
from tailcut.router.telemetry.usage import Account

_MOST_NAMES_IN_AN_ERROR = 20


class Directory:
    """Of two services that list one name, the earlier has it."""

    def __init__(self) -> None:
        self.services: list[Service] = []

    @property
    def revisions(self) -> list[Revision]:
        return [revision for service in self.services for revision in service.revisions]

    def cards(self, caller: Caller) -> dict[str, Card]:
        """By name, those that the caller may call."""
        owned: dict[str, tuple[Service, Card]] = {}
        for service in self.services:
            for name, card in service.cards.items():
                owned.setdefault(name, (service, card))
        return {name: card for name, (service, card) in owned.items() if caller.may_call(service.name, name)}

    def accounts(self, access: Access) -> Iterator[Account]:
        """All that a request could be counted in. One that is refused early has no model, and no tier yet."""
        for service in self.services:
            names = service.cards.keys()
            keys = access.keys_for(service.name)
            rights = {(key.tenant, frozenset(key.models or ())) for key in keys or ()}
            for tenant, models in {("", frozenset[str]())} if keys is None else rights:
                yield Account(tenant, "", STANDARD)
                for name in names & models if models else names:
                    yield Account(tenant, name, FLEX)
                    yield Account(tenant, name, STANDARD)

    def default_name(self, caller: Caller) -> str:
        """For a request that names no model. Empty where it would be a guess, or nothing is listed yet."""
        allowed = [[n for n in each.cards if caller.may_call(each.name, n)] for each in self.services]
        firsts = [names[0] for names in allowed if names]
        return firsts[0] if len(firsts) == 1 else ""

    def find(self, called: str | None, caller: Caller) -> tuple[Service, str]:
        """The service, and the name that it is called by."""
        name = called or self.default_name(caller)
        service = next((each for each in self.services if name and each.lists(name)), None)
        if service is None and len(self.services) == 1 and not (name and self.services[0].cards):
            service = self.services[0]  # no worker has answered yet, and the request may wait for one
        key = caller.key_for(service.name) if service else caller.key
        if key and key.models and name and name not in key.models:
            message = f"this key may not call {name[:200]!r}; {self._choices(caller)}"
            raise RequestError(Ending.FORBIDDEN, message)
        if service and (name or not service.cards):
            return service, name
        if not name:
            raise RequestError(Ending.INVALID, f"model is required; {self._choices(caller)}")
        raise RequestError(Ending.NOT_FOUND, f"no model {name[:200]!r} here; {self._choices(caller)}")

    def _choices(self, caller: Caller) -> str:
        names = list(self.cards(caller))
        more = " and more" * (len(names) > _MOST_NAMES_IN_AN_ERROR)
        return f"this serves {', '.join(names[:_MOST_NAMES_IN_AN_ERROR]) or 'none'}{more}"
