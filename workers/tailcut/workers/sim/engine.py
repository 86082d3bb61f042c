"""Plays an engine's steps in real time.

Its text is "[simulated]" and then numbered words, so that a gap would show.
"""

import asyncio
import functools
import time
from dataclasses import dataclass, replace
from typing import Any

from tailcut.core.parts import text_of
from tailcut.core.prompt import Prefix, read_prompt, whole_number
from tailcut.workers.engine import Job, Load
from tailcut.workers.sim.connector import Connector, Params, params_for
from tailcut.workers.sim.lengths import Lengths
from tailcut.workers.sim.profile import Profile
from tailcut.workers.sim.steps import Sequence, Steps

FIRST_WORD = "[simulated]"
_DEFAULT_CONTEXT_TOKENS = 131_072
_BLOCK_TOKENS = 64
_MAX_CATCH_UP_S = 0.25
_COLD_SLOWDOWN = 5


@dataclass(frozen=True, slots=True)
class _Script:
    tag: str
    length: int
    said: int
    """Words of the answer that the prompt already holds, when it is being continued."""
    blocks: Prefix
    priority: int


@dataclass(frozen=True)
class Faults:
    """Causes of a slow tail, to try the router and `tailcut explain` on."""

    batch_window_s: float = 0
    cold_s: float = 0
    pause_s: float = 0
    pause_every_s: float = 10
    adapter_load_s: float = 0


def _without_answer(request: dict[str, Any], chat: bool) -> tuple[dict[str, Any], str]:
    if chat and request.get("continue_final_message") and len(request["messages"]) > 1:
        return request | {"messages": request["messages"][:-1]}, text_of(
            request["messages"][-1].get("content")
        )
    if not chat and isinstance(prompt := request["prompt"], str) and (at := prompt.rfind(FIRST_WORD)) >= 0:
        return request | {"prompt": prompt[:at]}, prompt[at:]
    return request, ""


class SimEngine:
    """The engine of `tailcut worker sim`."""

    fingerprint = "tailcut-simulated"

    def __init__(
        self,
        profile: Profile,
        slots: int,
        lengths: Lengths,
        context_tokens: int | None = None,
        faults: Faults | None = None,
        connector: Connector | None = None,
    ) -> None:
        self.context_tokens = context_tokens or min(_DEFAULT_CONTEXT_TOKENS, profile.kv_tokens)
        self._profile, self._lengths = profile, lengths
        self._steps = Steps(profile, slots)
        self._jobs: dict[Job, tuple[Sequence, float]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._faults = faults or Faults()
        self._first_used_at = 0.0
        self._still_until = 0.0
        self.connector = connector
        self._pulls: dict[Job, tuple[asyncio.Task[None], asyncio.Future[int]]] = {}
        """For each second leg: the task that pulls its KV, and what tells that task how much to pull."""

    def prepare(self, request: dict[str, Any], chat: bool) -> tuple[Any, int]:
        asked, answer = _without_answer(request, chat)
        prompt, said = read_prompt(asked, chat=chat, block_tokens=_BLOCK_TOKENS), len(answer.split())
        length = self.context_tokens if request.get("ignore_eos") else self._lengths.of(prompt)
        length = max(length, said + (whole_number(request, "min_tokens", 0, self.context_tokens) or 1))
        priority = whole_number(request, "priority", -(1 << 63), 1 << 63) or 0
        return _Script(
            f"{prompt.digest % 4096:03x}", length, said, prompt.prefix, priority
        ), prompt.tokens + said

    def start(self, job: Job) -> None:
        script: _Script = job.prompt
        length = min(job.max_tokens, script.length - script.said)
        sequence = Sequence(job.prompt_tokens, length, job, script.blocks, script.priority)
        self._jobs[job] = sequence, time.monotonic()
        if self.connector and (params := params_for(job.request, "do_remote_prefill")):
            sequence.pulls_kv = True
            tokens: asyncio.Future[int] = asyncio.get_running_loop().create_future()
            self._pulls[job] = (
                asyncio.create_task(self._pull(self.connector, sequence, params, tokens)),
                tokens,
            )
        sequence.keeps_kv = bool(self.connector and params_for(job.request, "do_remote_decode"))
        self._steps.add(sequence)
        self._wake()

    async def _pull(
        self, connector: Connector, sequence: Sequence, params: Params, tokens: asyncio.Future[int]
    ) -> None:
        tag, job = await connector.pull(params, tokens), sequence.owner
        del self._pulls[job]
        job.prompt = replace(job.prompt, tag=tag or job.prompt.tag)
        job.queued_s = time.monotonic() - self._jobs[job][1]
        job.cached_tokens = params.get("remote_prefill_cached_tokens")
        self._steps.arrived(sequence, is_whole=tag is not None)
        self._wake()

    def _loaded(self, sequence: Sequence) -> None:
        self._steps.arrived(sequence)
        self._wake()

    def _release(self, sequence: Sequence) -> None:
        self._steps.release(sequence)
        self._wake()

    def stand_still(self, seconds: float) -> None:
        """No further step ends for this long, though the server goes on answering probes."""
        self._still_until = time.monotonic() + seconds

    async def load_adapter(self) -> None:
        """As in vLLM, no answer advances meanwhile."""
        self.stand_still(self._faults.adapter_load_s)
        await asyncio.sleep(self._faults.adapter_load_s)

    def _wake(self) -> None:
        now, window_s = time.monotonic(), self._faults.batch_window_s
        self._first_used_at = self._first_used_at or now
        if self._timer is None and window_s:
            self._timer = asyncio.get_running_loop().call_later(window_s, self._plan, now + window_s)
        elif self._timer is None:
            self._plan(now)

    def _plan(self, start: float) -> None:
        self._timer, now = None, time.monotonic()
        has_work = self._steps.plan()
        for sequence in self._steps.started:
            sequence.owner.queued_s = now - self._jobs[sequence.owner][1]
            sequence.owner.cached_tokens = sequence.cached_tokens
            if sequence.pulls_kv:
                self._pulls[sequence.owner][1].set_result(sequence.to_prefill)
            elif sequence.loading_tokens:
                load_s = self._steps.host.load(sequence.loading_tokens, now) - now
                asyncio.get_running_loop().call_later(load_s, self._loaded, sequence)
        if has_work:
            # From when the last step was due, not from now: a late timer must not slow the engine.
            faults = self._faults
            slowdown = _COLD_SLOWDOWN if now - self._first_used_at < faults.cold_s else 1
            end = max(start, now - _MAX_CATCH_UP_S, self._still_until) + slowdown * self._steps.duration_s(1)
            end += max(0.0, faults.pause_s - end % faults.pause_every_s)
            self._timer = asyncio.get_running_loop().call_later(max(0.001, end - now), self._step, end)

    def _step(self, end: float) -> None:
        _, ended = self._steps.commit(1)
        for sequence in [*self._steps.decoding, *ended]:
            job, tokens = sequence.owner, self._steps.generated(sequence)
            word = job.prompt.said + tokens - 1
            finish = None
            if tokens == sequence.output_tokens:
                finish = "stop" if word + 1 == job.prompt.length else "length"
            if finish and sequence.keeps_kv and self.connector:
                free = functools.partial(self._release, sequence)
                job.kept_kv = self.connector.keep(job.prompt.tag, sequence.cached_tokens, free)
            job.emit(f" {job.prompt.tag}.{word}" if word else FIRST_WORD, tokens, finish)
        self._plan(end)

    def abort(self, job: Job) -> None:
        if entry := self._jobs.pop(job, None):
            entry[0].keeps_kv = False  # unless it has ended, nobody will come for its KV
            self._steps.remove(entry[0])
        if pull := self._pulls.pop(job, None):
            pull[0].cancel()

    def load(self) -> Load:
        steps, capacity = self._steps, self._profile.kv_tokens
        running = len(steps.decoding) + len(steps.prefilling)
        receiving = len(steps.receiving)
        load = Load(running, len(steps.waiting) + receiving, capacity, steps.kv_tokens / capacity, receiving)
        if self._profile.host_cache_tokens:
            load.host_loads = steps.host.loaded_tokens, steps.host.loaded_s
        return load

    def healthy(self) -> bool:
        return True

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
