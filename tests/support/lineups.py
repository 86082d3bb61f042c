"""A router whose services are given as the operator gives them."""

import asyncio
import json

from stack import SHORT, chat

from tailcut.core.files.spec import parse_spec
from tailcut.core.spec.lineup import Lineup, RevisionRoute
from tailcut.core.spec.router import Routing
from tailcut.router.fleet.workers import Address
from tailcut.router.wiring.hosted import Belongings
from tailcut.router.wiring.router import Files, Router


def revision(model, **spec):
    """Its workers' group is named after its model."""
    route = RevisionRoute.of(parse_spec({"model": model, "engine": {"type": "sim", "slots": 2}} | spec))
    route.groups = {pool.name: pool.target.weights for pool in route.config.pools}
    return route


class Hosting:
    def __init__(self, is_endpoints=False, **files):
        self.whole = Router(Routing.model_validate({}), Files(**files), is_endpoints=is_endpoints)
        self.hosted = {}

    async def line_up(self, *revisions, share=0.0, service="chat"):
        lineup = Lineup(service=service, revisions=list(revisions), share=share)
        if service in self.hosted:
            self.hosted[service].prepare(lineup)
        else:
            self.hosted[service] = self.whole.host(lineup, Belongings())
        await self.hosted[service].probed()
        self.whole.publish(list(self.hosted.values()))

    async def workers(self, service="chat", pool="long", **by_model):
        """Returns once each has been tried."""
        addresses = [
            Address(worker.url, "short" if model == "small" else pool, group=model)
            for model, given in by_model.items()
            for worker in (given if isinstance(given, list) else [given])
        ]
        self.hosted[service].set_workers(addresses)
        await asyncio.gather(*(parts.workers.probed() for parts in self.whole.parts))


async def ask(router, model=None, text=SHORT, headers=None, **fields):
    """The status, the reply's model or its error, and the revision that answered."""
    reply, body = await router.post(chat(text, model=model, **fields), headers=headers)
    said = json.loads(body)
    return (
        reply.status,
        said.get("model") or said["error"]["message"],
        reply.headers.get("x-tailcut-revision"),
    )
