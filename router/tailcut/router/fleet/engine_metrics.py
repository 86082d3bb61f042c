"""What the router reads from an engine's /metrics. An engine may have any of it, or none."""

import re
from dataclasses import dataclass, replace

from tailcut.core.dialects import LIVE_COUNTERS
from tailcut.router.schedule.replicas.checks import Report

_CACHE_CONFIG = re.compile(rb"\nvllm:cache_config_info\{([^\n]*)")
_WHOLE_LABEL = re.compile(rb'(\w+)="(\d{1,15})"')
_ROUNDING = 0.005
"""By this share, the stated size of an ordinary KV may differ from that of its blocks."""
_WAITING = re.compile(rb"\n(?:vllm:num_requests_waiting|sglang:num_queue_reqs)(?:\{[^\n]*\})? (\d[\d.e+-]*)")
_RUNNING = re.compile(rb"\nvllm:num_requests_running(?:\{[^\n]*\})? (\d[\d.e+-]*)")
_KV_USED = re.compile(rb"\nvllm:kv_cache_usage_perc(?:\{[^\n]*\})? (\d[\d.e+-]*)")
_WAITING_FOR_ROOM = re.compile(
    rb'\nvllm:num_requests_waiting_by_reason\{[^\n]*reason="capacity"[^\n]*\} (\d[\d.e+-]*)'
)
_AWAKE = re.compile(rb'\nvllm:engine_sleep_state\{[^\n]*sleep_state="awake"[^\n]*\} (\d[\d.e+-]*)')
_ABORTS = re.compile(rb'\nvllm:request_success_total\{[^\n]*finished_reason="abort"[^\n]*\} (\d[\d.e+-]*)')
_HOST_LOADS = (
    re.compile(rb'\nvllm:prompt_tokens_cached_by_source_total\{[^\n]*source="host"[^\n]*\} (\d[\d.e+-]*)'),
    re.compile(rb"\nvllm:kv_offload_load_time_total(?:\{[^\n]*\})? (\d[\d.e+-]*)"),
)
"""The time is summed over a replica's GPUs, so a wide one's loads seem dearer than they are."""
_has_host_cache = re.compile(rb'vllm:kv_offload_|kv_offloading_size="[1-9]').search
_RANK = re.compile(rb'\nvllm:num_requests_running\{(?:[^\n]*,)?engine="(\d{1,4})"')
_OF_A_RANK = re.compile(
    rb'\nvllm:(?:num_requests|kv_|cache_config|prompt_tokens_cached_by)[^\n]*?[{,]engine="(\d{1,4})"[^\n]*'
)
_COUNTERS = re.compile(rb"\n(?:%b)(?:\{[^\n]*\})? (\S+)" % "|".join(LIVE_COUNTERS).encode())


@dataclass(frozen=True)
class EngineMetrics:
    """Over all of an engine's ranks."""

    waiting: int
    """For room, and not for a grammar or an adapter, where the engine tells them apart."""
    deferred: int
    """Those that wait for something else, such as another replica's KV."""
    holds: int | None
    """Requests that run or wait."""
    kv_tokens: int | None
    kv_is_uneven: bool
    """Its model has sliding windows or recurrent layers, so short requests do not get `kv_tokens`."""
    kv_used: float | None
    """As a share of `kv_tokens`."""
    progress: tuple[bytes, ...]
    """Changes whenever the engine works. Empty for one that has no token counters."""
    is_asleep: bool
    """It takes requests, and answers none until it is woken."""
    aborts: float | None
    """How many answers the engine has aborted. Those whose callers left are not counted."""
    lacks_nixl: bool
    """It has vLLM's metrics, but not those of the connector that hands KV over."""
    host_loads: tuple[float, float] | None
    """As in a `Report`."""
    ranks: tuple[Report, ...] = ()
    """Those of each data-parallel rank, in the order in which it is addressed. Empty where there is one."""

    @property
    def reports(self) -> tuple[Report, ...]:
        """What the scheduler takes of them: one for each replica."""
        figures = self.waiting, self.kv_used, self.kv_tokens, self.holds, self.deferred, self.kv_is_uneven
        return self.ranks or (Report(*figures, self.host_loads),)


def _kv_sizes(text: bytes) -> tuple[int, int]:
    """The tokens that an engine says its KV holds, and the tokens in its blocks if it says that too."""
    ranks = [dict(_WHOLE_LABEL.findall(labels)) for labels in _CACHE_CONFIG.findall(text)]
    stated = sum(int(rank.get(b"kv_cache_size_tokens", 0)) for rank in ranks)
    first = ranks[0] if ranks else {}  # each rank lists the blocks of all
    block_tokens = first.get(b"effective_attention_block_size") or first.get(b"block_size", 0)
    in_blocks = int(first.get(b"num_gpu_blocks", 0)) * int(block_tokens)
    return stated, in_blocks or stated


def parse_metrics(body: bytes) -> EngineMetrics:
    text = b"\n" + body
    whole = _summed(text, has_host_cache=bool(_has_host_cache(text)))
    lines: dict[int, list[bytes]] = {rank: [] for rank in sorted(map(int, _RANK.findall(text)))}
    if len(lines) < 2:
        return whole
    for found in _OF_A_RANK.finditer(text):
        lines.get(int(found[1]), []).append(found[0])
    ranks = (_summed(b"".join(own), has_host_cache=bool(whole.host_loads)) for own in lines.values())
    return replace(
        whole, ranks=tuple(each.reports[0]._replace(kv_is_uneven=whole.kv_is_uneven) for each in ranks)
    )


def _summed(text: bytes, *, has_host_cache: bool) -> EngineMetrics:
    used, counters = _KV_USED.findall(text), _COUNTERS.findall(text)
    running, waiting = _RUNNING.findall(text), round(sum(map(float, _WAITING.findall(text))))
    for_room, aborts = _WAITING_FOR_ROOM.findall(text), _ABORTS.findall(text)
    waiting_for_room = round(sum(map(float, for_room))) if for_room else waiting
    stated, in_blocks = _kv_sizes(text)
    loaded_tokens, loaded_s = (sum(map(float, each.findall(text))) for each in _HOST_LOADS)
    return EngineMetrics(
        waiting=waiting_for_room,
        deferred=max(0, waiting - waiting_for_room),
        holds=round(sum(map(float, running))) + waiting if running else None,
        kv_tokens=stated or None,
        kv_is_uneven=abs(stated - in_blocks) > _ROUNDING * stated,
        kv_used=sum(map(float, used)) / len(used) if used else None,
        # KV use moves during a long prefill, before any counter does.
        progress=(*counters, *used) if counters else (),
        is_asleep=not all(map(float, _AWAKE.findall(text))),
        aborts=sum(map(float, aborts)) if aborts else None,
        lacks_nixl=bool(running) and b"\nvllm:nixl_" not in text,
        host_loads=(loaded_tokens, loaded_s) if has_host_cache else None,
    )


NO_METRICS = parse_metrics(b"")
