"""Fits a model: ridge scores over hashed terms, then LightGBM over those scores and the measures."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import lightgbm
import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import erfcx

from tailcut.core.errors import InputError
from tailcut.router.predict.example import Example
from tailcut.router.predict.features import DEMANDED, MEASURES, TERM_BITS
from tailcut.router.predict.folder import Model

MIN_ROWS = 20
_FOLDS = 5
_USUAL_OBEDIENCE = 0.75
_SPLITS = (0.15, 0.35, 0.55, 0.75, 0.9)
"""Beside the length itself, a score is fitted to whether it is above each of these quantiles."""
_LARGEST_FAMILY = 40
"""More rows than this that open alike are a template, and no conversation."""
_WEIGHT_STEP = 1 / 32
"""Rounding to it costs no accuracy, and lets a folder fit in a ConfigMap."""

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


def _term_matrix(examples: Sequence[Example]) -> Any:
    sizes = np.array([len(example.features.terms) for example in examples])
    columns = np.concatenate([example.features.terms for example in examples]).astype(np.int32)
    values = np.repeat(sizes**-0.5, sizes).astype(np.float32)
    return sparse.csr_matrix((values, columns, np.r_[0, sizes.cumsum()]), shape=(len(sizes), 1 << TERM_BITS))


def _folds(examples: Sequence[Example]) -> Ints:
    sizes = Counter(example.family for example in examples)
    largest = min(_LARGEST_FAMILY, len(examples) // 20)
    keys = [e.family if e.family and sizes[e.family] <= largest else -at for at, e in enumerate(examples)]
    distinct, places = np.unique(keys, return_inverse=True)
    return np.random.default_rng(0).permutation(len(distinct))[places] % _FOLDS


def _ridge(matrix: Any, labels: Floats) -> Floats:
    """Conjugate gradients on all labels at once, which costs little more than on one."""
    residual = matrix.T @ labels.astype(np.float32)
    weights, direction, size = np.zeros_like(residual), residual.copy(), (residual**2).sum(0)
    for _ in range(20):
        image = matrix.T @ (matrix @ direction) + direction
        step = size / ((direction * image).sum(0) + 1e-20)
        weights += step * direction
        residual -= step * image
        before, size = size, (residual**2).sum(0)
        direction = residual + size / (before + 1e-20) * direction
    return np.asarray(weights)


def _scores(matrix: Any, labels: Floats, folds: Ints) -> tuple[Floats, Floats]:
    """Term weights, and each row's scores from weights that did not see it, as the trees will meet them."""
    rows_with = np.bincount(matrix.indices, minlength=matrix.shape[1])
    used = np.flatnonzero(rows_with > 1)
    rarity = ((np.log(len(labels) / rows_with[used]) + 1) / 5).astype(np.float32)
    scaled, labels = (matrix[:, used] @ sparse.diags(rarity)).tocsr(), labels - labels.mean(0)
    weights, scores = np.zeros((matrix.shape[1], labels.shape[1])), np.zeros(labels.shape)
    for fold in range(_FOLDS):
        held = folds == fold
        fitted = _ridge(scaled[~held], labels[~held])
        scores[held] = scaled[held] @ fitted
        weights[used] += fitted * rarity[:, None] / _FOLDS
    step = _WEIGHT_STEP * 2.0 ** np.round(np.log2(labels.std(0) + 1e-3))
    return np.round(weights / step) * step + 0.0, scores


def _imputed(matrix: Any, bounds: Floats, uncut: NDArray[np.bool_], folds: Ints) -> Floats:
    """A lower bound becomes the length that is expected of that prompt, given that it is longer."""
    lengths = bounds
    for _ in range(0 if uncut.all() else 3):
        expected = lengths.mean() + _scores(matrix, lengths[:, None], folds)[1][:, 0]
        spread = max(0.4, float(np.std(lengths - expected)))
        above = (
            spread * np.sqrt(2 / np.pi) / erfcx(np.clip((bounds - expected) / spread, -20, 20) / np.sqrt(2))
        )
        lengths = np.where(uncut, bounds, np.maximum(bounds, expected + above))
    return lengths


def _labels(lengths: Floats, sources: NDArray[np.str_]) -> Floats:
    """Where rows name their source, a score also learns its mean and spread, and the length within it."""
    labels = [lengths, *(lengths > split for split in np.quantile(lengths, _SPLITS))]
    names, places, counts = np.unique(sources, return_inverse=True, return_counts=True)
    if 1 < len(names) <= len(lengths) // 50:
        mean = (np.bincount(places, lengths) / counts)[places]
        labels += [
            lengths - mean,
            mean,
            np.sqrt(np.bincount(places, (lengths - mean) ** 2) / counts)[places],
        ]
    return np.column_stack(labels).astype(float)


def _boost(features: Floats, lengths: Floats, trees: int, **objective: object) -> lightgbm.Booster:
    settings = {
        "num_leaves": int(np.clip(len(lengths) // 200, 4, 63)),
        "min_data_in_leaf": int(np.clip(len(lengths) // 20, 3, 20)),
        "max_depth": 6,  # deeper trees cost half as much again to walk, and rank no better
        "feature_fraction": 0.4,
        "verbosity": -1,
        "deterministic": True,
        "force_col_wise": True,
        "num_threads": 1,
    }
    return lightgbm.train(settings | objective, lightgbm.Dataset(features, lengths), trees)


def _upper(features: Floats, lengths: Floats, folds: Ints) -> tuple[lightgbm.Booster, float]:
    """Trees cover the rows that they were fitted on better than new ones: an offset makes up for that."""
    misses: list[float] = []
    for fold in range(_FOLDS):
        held = folds == fold
        p90 = _boost(
            features[~held],
            lengths[~held],
            40,
            objective="quantile",
            alpha=0.9,
            learning_rate=0.2,
            num_leaves=15,
        )
        misses.extend(lengths[held] - p90.predict(features[held]))
        if len(misses) >= 5000:
            break
    return p90, float(np.quantile(misses, 0.9))


def train(examples: Sequence[Example], base: Model | None = None) -> Model:
    """The scores of `base` are kept as features, so that what it knows is not lost on a small sample."""
    uncut = np.array([example.uncut for example in examples])
    if uncut.sum() < MIN_ROWS:
        raise InputError(f"training needs at least {MIN_ROWS} whole answers, and got {uncut.sum()}")
    matrix, folds = _term_matrix(examples), _folds(examples)
    lengths = _imputed(matrix, np.log1p([example.tokens for example in examples]), uncut, folds)
    weights, scores = _scores(matrix, _labels(lengths, np.array([e.source for e in examples])), folds)
    if base:
        known = base.weights.astype(np.float32)
        weights, scores = np.column_stack([weights, known]), np.column_stack([scores, matrix @ known])
    features = np.column_stack([np.array([example.features.measures for example in examples]), scores])
    trees = int(np.clip(len(lengths) // 30, 100, 400))
    median = _boost(
        features, lengths, trees, objective="huber", alpha=0.5, learning_rate=max(0.1, 16 / trees)
    )
    p90, offset = _upper(features, lengths, folds)
    # Too few prompts demand a length for trees to learn that it counts, so one figure stands for them all.
    shares = (np.expm1(lengths) / features[:, DEMANDED])[~np.isnan(features[:, DEMANDED])]
    obedience = round(float(np.quantile(shares, 0.25)), 3) if len(shares) >= MIN_ROWS else _USUAL_OBEDIENCE
    texts = [booster.model_to_string().encode() for booster in (median, p90)]
    return Model(
        list(MEASURES), weights.astype(np.float16), texts[0], texts[1], offset, len(lengths), obedience
    )


def blank() -> Model:
    """A median of 200 tokens and a p90 of 800, whatever the prompt."""
    nothing = np.zeros((MIN_ROWS, len(MEASURES) + 1))
    median, p90 = (
        _boost(nothing, np.full(MIN_ROWS, np.log1p(tokens)), 1, objective="l2") for tokens in (200, 800)
    )
    texts = [booster.model_to_string().encode() for booster in (median, p90)]
    return Model(
        list(MEASURES), np.zeros((1 << TERM_BITS, 1), np.float16), texts[0], texts[1], 0, 0, _USUAL_OBEDIENCE
    )
