"""Turns the flags of `tailcut route` into a router's configuration."""

import math
import re
from collections.abc import Sequence
from urllib.parse import urlsplit

from tailcut.core.errors import InputError
from tailcut.core.files.spec import parse_spec
from tailcut.core.http.client import Origin
from tailcut.core.spec.roles import KV_ROLES
from tailcut.core.spec.routing import RouterConfig
from tailcut.core.spec.service import SLOTS
from tailcut.core.target import DISCOVERED
from tailcut.router.fleet.dns import Named, Resolver
from tailcut.router.fleet.workers import Address

_is_url = re.compile(r"[^=]+:[^=]+").fullmatch
_OUTAGE_S = 10
"""Enough for a quick restart. Nothing here starts a worker, so a longer wait would be in vain."""


def _pair(flag: str, text: str, shape: str) -> tuple[str, str]:
    pool, _, value = text.partition("=")
    if not (pool and value):
        raise InputError(f"{flag} takes {shape}, not {text!r}")
    return pool.strip().lower(), value.strip()


def _named(pool: str, url: str) -> Named:
    if not url.lower().startswith("dns+http://"):
        raise InputError(f"{url!r}: only dns+http:// can be followed, since a certificate names no address")
    parts = urlsplit(Origin(url[len("dns+") :]).url)
    return Named(str(parts.hostname), parts.port or 80, pool, parts.path)


def _pools(
    with_workers: Sequence[str], up_to: Sequence[str], roles: Sequence[str]
) -> list[dict[str, object]]:
    """As a spec lists them."""
    defaults = {pool.name: pool.up_to_tokens for pool in RouterConfig.default().pools}
    named = dict.fromkeys(with_workers)
    bounds: dict[str, int | None] = defaults if named.keys() <= defaults.keys() else dict(named)
    for pool, tokens in (_pair("--up-to", text, "POOL=TOKENS") for text in up_to):
        if pool not in bounds or not tokens.isdecimal():
            raise InputError(f"--up-to takes a whole number for one of: {', '.join(bounds)}")
        bounds[pool] = int(tokens)
    role_of: dict[str, str] = {}
    for pool, role in (_pair("--role", text.lower(), "POOL=ROLE") for text in roles):
        if pool not in named or role not in KV_ROLES or role_of.setdefault(pool, role) != role:
            raise InputError(f"--role takes either prefill or decode for one of: {', '.join(named)}")
    unbounded = [pool for pool, tokens in bounds.items() if tokens is None]
    if not unbounded or sum(pool not in role_of for pool in unbounded) > 1:
        raise InputError(f"give --up-to POOL=TOKENS for every pool but the longest, of: {', '.join(bounds)}")

    def place(pool: str) -> tuple[float, bool, bool]:
        return bounds[pool] or math.inf, role_of.get(pool) != "prefill", pool not in role_of

    return [
        {"name": pool, "upToTokens": bounds[pool], "role": role_of.get(pool)}
        for pool in sorted(bounds, key=place)
    ]


def configure(
    workers: Sequence[str],
    up_to: Sequence[str],
    slots: int | None,
    routing: dict[str, object],
    roles: Sequence[str] = (),
) -> tuple[RouterConfig, Resolver]:
    pairs = [
        ("all", text) if _is_url(text) else _pair("--worker", text, "POOL=URL or a URL") for text in workers
    ]
    if any("@" in url for _, url in pairs):
        raise InputError("--worker takes no credentials: put the workers' key in TAILCUT_WORKER_KEY")
    names = [_named(pool, url) for pool, url in pairs if url.lower().startswith("dns+")]
    addresses = [Address(Origin(url).url, pool) for pool, url in pairs if not url.lower().startswith("dns+")]
    if len({address.url for address in addresses}) < len(addresses):
        raise InputError("the same URL is given to --worker twice")
    pools = _pools([pool for pool, _ in pairs], up_to, roles)
    spec = parse_spec(
        {"model": DISCOVERED.weights, "engine": {"slots": slots or SLOTS}, "pools": pools, "router": routing}
    )
    config = RouterConfig.of(spec)
    for pool in config.pools:
        pool.finds_slots = slots is None
    config.outage_s = _OUTAGE_S
    return config, Resolver(addresses, names)


def peers_of(peers: Sequence[str], port: int | None) -> list[tuple[str, int]]:
    if bool(peers) != bool(port):
        raise InputError("give --peer and --peer-port together")
    parts = [peer.rpartition(":") for peer in peers]
    if not all(host and number.isdecimal() and int(number) < 65536 for host, _, number in parts):
        raise InputError("--peer takes HOST:PORT, with the other router's --peer-port")
    return [(host.strip("[]"), int(number)) for host, _, number in parts]
