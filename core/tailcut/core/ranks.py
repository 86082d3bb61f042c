"""The names of replicas. A worker with several data-parallel ranks is a replica for each of them."""

RANK_HEADER = b"x-data-parallel-rank"
"""It makes vLLM send a request to one rank."""


def replica_name(url: str, rank: int | None) -> str:
    return url if rank is None else f"{url}#{rank}"


def replica_names(url: str, ranks: int) -> list[str]:
    return [replica_name(url, rank) for rank in range(ranks)] if ranks > 1 else [url]


def worker_and_rank(name: str) -> tuple[str, int | None]:
    """The worker's URL, and the rank if it has several."""
    url, _, rank = name.partition("#")
    return url, int(rank) if rank else None
