"""Learning from the traffic served. It does no I/O: its owner trains what it asks for, and hands the model
back.

Predictions are recalibrated after every answer. A model trained on the sample first runs in the shadow of the
one in use, and replaces it only if it does better on answers that neither has seen.
"""

import math
import statistics
import zlib
from collections import deque
from dataclasses import dataclass, field

from tailcut.core.prompt import Prompt
from tailcut.router.predict.calibration import Calibration
from tailcut.router.predict.example import Example
from tailcut.router.predict.features import Extracted, extract
from tailcut.router.predict.model import Predictor, tokens_of

SAMPLE_SIZE = 4000
FIRST_TRAINING = 200
_LONGEST_WAIT = 32_000
"""In answers, between trainings."""
_GOOD_ENOUGH = 0.1
"""Mean error in log length. Below it, ordering has nothing to gain from training."""
_TRIAL = {100: 1.5, 200: 0.5, 300: 0.0}
"""After this many answers, the lead in standard errors that wins."""
_HINT_SPREAD = 0.4


@dataclass(slots=True)
class Prediction:
    """One request's predicted length, with what learning needs once the true one is known."""

    tokens: int
    p90: int
    features: Extracted
    caller: str
    group: int
    cap: int | None
    raw: tuple[float, float]
    by: Predictor | None
    """None when it follows the client's hint."""


class Sample:
    """The latest examples. When it is full, the caller with the most gives way, so a flood evicts only
    itself."""

    def __init__(self) -> None:
        self._by_caller: dict[str, deque[Example]] = {}
        self._size = 0

    def add(self, example: Example) -> None:
        self._by_caller.setdefault(example.source, deque()).append(example)
        self._size += 1
        if self._size > SAMPLE_SIZE:
            largest = max(self._by_caller.values(), key=len)
            caller, self._size = largest.popleft().source, self._size - 1
            if not largest:
                del self._by_caller[caller]

    def __len__(self) -> int:
        return self._size

    def examples(self) -> list[Example]:
        return [example for examples in self._by_caller.values() for example in examples]


@dataclass
class _Trial:
    predictor: Predictor
    calibration: Calibration = field(default_factory=Calibration)
    leads: list[float] = field(default_factory=list)


def _error(median: float, length: float, uncut: bool) -> float:
    return abs(length - median) if uncut else max(0.0, length - median)


class Learner:
    """The model in use, its calibration, and a challenger on trial."""

    def __init__(self, predictor: Predictor, *, learns: bool = True) -> None:
        self.predictor, self.learns = predictor, learns
        self.calibration, self._hints = Calibration(), Calibration()
        self.sample = Sample()
        self.answers = self.replacements = 0
        self._trial: _Trial | None = None
        self._due, self._wait = FIRST_TRAINING, FIRST_TRAINING
        self._error, self._trained_at = 1.0, 0

    def predict(self, prompt: Prompt, caller: str = "", hint: int | None = None) -> Prediction:
        features, group = (
            extract(prompt),
            zlib.crc32(" ".join([caller, *prompt.tags]).encode(errors="replace")),
        )
        raw = (math.log1p(hint), math.log1p(hint) + _HINT_SPREAD) if hint else self.predictor.score(features)
        # One caller's false hints say nothing of another's, so a new group takes its hints as they are.
        unknown = hint and group not in self._hints.groups
        median, p90 = raw if unknown else (self._hints if hint else self.calibration).applied(group, raw)
        cap = prompt.max_tokens
        return Prediction(
            tokens_of(median, cap),
            tokens_of(p90, cap),
            features,
            caller,
            group,
            cap,
            raw,
            None if hint else self.predictor,
        )

    def observe(self, prediction: Prediction, tokens: int, *, uncut: bool) -> None:
        if not self.learns:
            return
        length = math.log1p(tokens)
        known_below = (math.log1p(prediction.cap) if prediction.cap else math.inf) if uncut else length
        if prediction.by is None:
            self._hints.overall.median = self._hints.overall.p90 = 0.0
            self._hints.observe(prediction.group, prediction.raw, length, known_below)
        raw = prediction.raw if prediction.by is self.predictor else self.predictor.score(prediction.features)
        error = _error(self.calibration.applied(prediction.group, raw)[0], length, uncut)
        self.calibration.observe(prediction.group, raw, length, known_below)
        self.sample.add(Example(prediction.features, tokens, uncut, prediction.caller))
        self.answers += uncut
        self._error += (error - self._error) / 50
        if trial := self._trial:
            raw = trial.predictor.score(prediction.features)
            trial.leads.append(
                error - _error(trial.calibration.applied(prediction.group, raw)[0], length, uncut)
            )
            trial.calibration.observe(prediction.group, raw, length, known_below)
            self._judge(trial)

    def _judge(self, trial: _Trial) -> None:
        if (needed := _TRIAL.get(count := len(trial.leads))) is None:
            return
        if statistics.fmean(trial.leads) > needed * statistics.pstdev(trial.leads) / math.sqrt(count):
            self.predictor, self.calibration, self._trial = trial.predictor, trial.calibration, None
            self.replacements += 1
            self._due = min(self._due, self._trained_at + (wait := min(SAMPLE_SIZE, self._trained_at // 2)))
            self._wait = max(wait, FIRST_TRAINING)
        elif count == max(_TRIAL):
            self._trial = None

    def to_train_on(self) -> list[Example] | None:
        """The sample, when a training is due. The wait doubles each time, until a new model wins."""
        if self.answers < self._due or self._trial or self._error < _GOOD_ENOUGH:
            return None
        self._trained_at = self.answers
        self._due, self._wait = self.answers + self._wait, min(2 * self._wait, _LONGEST_WAIT)
        return self.sample.examples()

    def adopt(self, predictor: Predictor, calibration: Calibration) -> None:
        """Takes a model that has won its trial elsewhere."""
        self.predictor, self.calibration, self._trial = predictor, calibration, None

    def challenge(self, predictor: Predictor) -> None:
        trial = self._trial = _Trial(predictor)
        trial.calibration.overall.seen = (
            FIRST_TRAINING // 4
        )  # it was fitted on this traffic, so it starts near
