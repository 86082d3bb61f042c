"""The predictor of a running router: the folder that it follows, its training, what it shares with
other routers, and what survives a restart."""

import asyncio
import logging
import math
import os
import time
import zlib
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from tailcut.core.errors import InputError
from tailcut.core.spec.routing import RouterConfig
from tailcut.core.stats import PredictorStats
from tailcut.router.predict import folder, trainer
from tailcut.router.predict.calibration import Calibration
from tailcut.router.predict.example import Example, Packed
from tailcut.router.predict.learner import Learner, Prediction, Sample
from tailcut.router.predict.model import Predictor
from tailcut.router.predict.quality import Quality
from tailcut.router.predict.state import STATE_FILE, STATE_VERSION, UNTRAINED, Generation, Lesson, State

_CHECK_EVERY_S = 0.5
_SAVE_EVERY_S = 60
_EXAMPLES_IN_A_LESSON = 16
"""A busy router shares only this many of its answers at a time. That costs little CPU, and fits in one
message however long their prompts were."""

log = logging.getLogger(__name__)


class _Trained(NamedTuple):
    generation: Generation
    files: dict[str, bytes]


class _Opened(NamedTuple):
    """A state, with the parts that are slow to read."""

    state: State
    predictor: Predictor | None
    examples: list[Example]

    @classmethod
    def of(cls, data: bytes) -> "_Opened":
        state = State.read(data)
        examples = [msgspec.msgpack.decode(packed, type=Packed).example() for packed in state.sample]
        return cls(state, Predictor(folder.model_of(state.model)) if state.model else None, examples)


class LivePredictor:
    """A learner with its files and its trainer."""

    def __init__(self, config: RouterConfig, path: Path | None = None, state: Path | None = None) -> None:
        self._config, self._path, self._state = config, path, state if config.learn else None
        self._manifest = b""
        self._learned: dict[Predictor, _Trained] = {}
        self._untold_examples: deque[Example] = deque(maxlen=_EXAMPLES_IN_A_LESSON)
        self._untold_groups: set[int] = set()
        self._problems: dict[str, str] = {}
        self._stats, self._stats_at = PredictorStats(), -math.inf
        self._observed = self._saved = 0
        self._first = folder.SHIPPED if config.uses_shipped_model else folder.BLANK
        self.quality = Quality(config)
        self.learner = Learner(self._changed_model() or Predictor.load(self._first), learns=config.learn)
        if self._state and (self._state / STATE_FILE).exists():
            try:
                self._restore(_Opened.of((self._state / STATE_FILE).read_bytes()))
            except (OSError, ValueError, KeyError) as error:
                self._note(
                    "restore", f"{self._state / STATE_FILE} is unusable, and is left as it is: {error}"
                )
                self._state = None

    @property
    def _base(self) -> bytes:
        return self._manifest or (b"blank" if self._first == folder.BLANK else b"")

    def move_to(self, config: RouterConfig) -> None:
        """Takes a later revision's or edit's settings. Automatic bounds carry over where they still fit."""
        self._keep_bounds(config, {pool.name: pool.up_to_tokens for pool in self._config.pools if pool.auto})
        self._config = self.quality.config = config
        self.learner.learns = config.learn

    @staticmethod
    def _keep_bounds(config: RouterConfig, known: Mapping[str, int | None]) -> None:
        pools = config.pools
        bounds = [known.get(p.name, p.up_to_tokens) if p.auto else p.up_to_tokens for p in pools]
        if (given := [bound for bound in bounds if bound]) == sorted(given):
            for pool, bound in zip(pools, bounds, strict=True):
                pool.up_to_tokens = bound

    def _note(self, topic: str, problem: str) -> None:
        if problem and problem != self._problems.get(topic):
            log.error("predictor: %s", problem)
        self._problems[topic] = problem

    def _changed_model(self) -> Predictor | None:
        if self._path is None:
            return None
        try:
            manifest = (self._path / "manifest.json").read_bytes()
            changed = Predictor.load(self._path) if manifest != self._manifest or not manifest else None
        except (OSError, InputError) as error:
            cause = (
                f"{self._path} is not a usable predictor folder: {error.strerror}"
                if isinstance(error, OSError)
                else error
            )
            self._note(
                "model", f"{cause}; the {'last good' if self._manifest else self._first.name} model is in use"
            )
            return None
        self._manifest = manifest
        self._note("model", "")
        return changed

    @property
    def generation(self) -> Generation:
        trained = self._learned.get(self.learner.predictor)
        return trained.generation if trained else UNTRAINED

    def _restore(self, opened: _Opened) -> None:
        state, learner = opened.state, self.learner
        if len(opened.examples) > len(learner.sample):
            learner.sample = Sample()
            for example in opened.examples:
                learner.sample.add(example)
            self._keep_bounds(self._config, state.bounds)
        if state.base != self._base:
            return
        if opened.predictor and state.generation > self.generation:
            self._learned = {opened.predictor: _Trained(state.generation, state.model)}
            learner.adopt(opened.predictor, Calibration(state.overall, state.groups))
        elif (state.generation if state.model else UNTRAINED) == self.generation:
            learner.calibration.merge(state.overall, state.groups)

    async def state(self, *, with_sample: bool = True) -> bytes:
        sample = await trainer.packed(self.learner.sample.examples() if with_sample else [])
        bounds = {
            pool.name: pool.up_to_tokens for pool in self._config.pools if pool.auto and pool.up_to_tokens
        }
        generation, model = self._learned.get(self.learner.predictor, (UNTRAINED, {}))
        overall, groups = self.learner.calibration.overall, dict(self.learner.calibration.groups)
        state = State(STATE_VERSION, self._base, model, overall, groups, sample, bounds, generation)
        return msgspec.msgpack.encode(state)

    async def take_state(self, data: bytes) -> None:
        """Takes another router's, as far as that knows more."""
        try:
            self._restore(await asyncio.to_thread(_Opened.of, data))
        except (ValueError, KeyError) as error:
            log.warning("predictor: another router's state is unusable: %s", error)
        self._observed += 1

    async def save(self) -> None:
        if self._state is None or not self._config.learn or self._saved == self._observed:
            return
        self._saved = self._observed
        try:
            await asyncio.to_thread(folder.write, {STATE_FILE: await self.state()}, self._state)
            self._note("save", "")
        except InputError as error:
            self._note("save", str(error))

    def lesson(self, *, from_the_start: bool = False) -> Lesson | None:
        """What has been learned since the last lesson, or since the start, if anything."""
        calibration = self.learner.calibration
        groups, examples = dict(calibration.groups), []
        if not from_the_start:
            groups = {group: groups[group] for group in self._untold_groups & groups.keys()}
            examples = list(map(Packed.of, self._untold_examples))
            self._untold_groups.clear()
            self._untold_examples.clear()
        if not (self._config.learn and (groups or examples)):
            return None
        base, size = zlib.crc32(self._base), len(self.learner.sample)
        return Lesson(base, self.generation, size, calibration.overall, groups, examples)

    def take_lesson(self, lesson: Lesson) -> None:
        if not self._config.learn:
            return
        self._observed += 1
        for packed in lesson.examples:
            self.learner.sample.add(packed.example())
        if (lesson.base, lesson.generation) == (zlib.crc32(self._base), self.generation):
            self.learner.calibration.merge(lesson.overall, lesson.groups)

    def lacks_model_of(self, lesson: Lesson) -> bool:
        is_comparable = self._config.learn and lesson.base == zlib.crc32(self._base)
        return is_comparable and lesson.generation > self.generation

    def lacks_sample_of(self, lesson: Lesson) -> bool:
        return (
            self._config.learn and lesson.sample_size > 2 * len(self.learner.sample) + _EXAMPLES_IN_A_LESSON
        )

    def observe(self, prediction: Prediction, tokens: int, *, finished: bool, capped: bool) -> None:
        self._observed += 1
        uncut = finished and not capped
        self.learner.observe(prediction, tokens, uncut=uncut)
        self._untold_examples.append(Example(prediction.features, tokens, uncut, prediction.caller))
        self._untold_groups.add(prediction.group)
        if finished:
            self.quality.observe(prediction.tokens, prediction.p90, tokens)

    async def _train(self) -> None:
        learner = self.learner
        if examples := learner.to_train_on():
            try:
                files = await trainer.trained(
                    examples, self._path if self._path and self._manifest else self._first
                )
                challenger = await asyncio.to_thread(lambda: Predictor(folder.model_of(files)))
            except (InputError, OSError) as error:
                log.warning("predictor: %s", error)
                return
            trained = _Trained((self.generation[0] + 1, os.urandom(8).hex()), files)
            self._learned = {p: each for p, each in self._learned.items() if p is learner.predictor}
            self._learned[challenger] = trained
            learner.challenge(challenger)

    async def keep_training(self) -> None:
        while True:
            before = time.monotonic()
            await self._train()
            await asyncio.sleep(max(_CHECK_EVERY_S, time.monotonic() - before))

    async def keep_current(self) -> None:
        saved_at = time.monotonic()
        while True:
            await asyncio.sleep(_CHECK_EVERY_S)
            if self._path and (changed := await asyncio.to_thread(self._changed_model)):
                log.info("predictor: now using the model in %s", self._path)
                sample, self.learner = self.learner.sample, Learner(changed, learns=self._config.learn)
                self.learner.sample = sample
            self.quality.tune_bounds(now := time.monotonic())
            if now - saved_at > _SAVE_EVERY_S:
                saved_at = now
                await self.save()

    def stats(self, now: float) -> PredictorStats:
        if now - self._stats_at > 1 or self._stats.tau is None:
            self._stats, self._stats_at = self.quality.stats(), now
        learned, offsets = self.learner.predictor in self._learned, self.learner.calibration.overall
        return msgspec.structs.replace(
            self._stats,
            drift=round(math.exp(offsets.median), 2) if offsets.seen else None,
            model="learned" if learned else "given" if self._manifest else self._first.name,
            problem="; ".join(filter(None, self._problems.values())),
            bounds={pool.name: pool.up_to_tokens for pool in self._config.pools if pool.up_to_tokens},
        )
