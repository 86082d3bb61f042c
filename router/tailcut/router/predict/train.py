"""Fits a model: ridge scores over hashed terms, then LightGBM over those scores and the measures."""

from collections.abc import Sequence
from typing import Any

import lightgbm
import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import lsqr

from tailcut.core.errors import InputError
from tailcut.core.prompt import Prompt
from tailcut.router.predict.features import MEASURES, TERM_BITS, extract
from tailcut.router.predict.folder import Model

MIN_ROWS = 20
_FOLDS = 5
_SPLITS = (0.15, 0.35, 0.55, 0.75, 0.9)
"""Beside the length itself, a score is fitted to whether it is above each of these quantiles."""

Floats = NDArray[np.float64]


def _term_matrix(terms: Sequence[NDArray[np.uint32]]) -> Any:
    sizes = np.array([len(row) for row in terms])
    columns = np.concatenate(terms).astype(np.int32)
    matrix = sparse.csr_matrix(
        (np.repeat(sizes**-0.5, sizes), columns, np.r_[0, sizes.cumsum()]), shape=(len(terms), 1 << TERM_BITS)
    )
    matrix.sum_duplicates()
    return matrix


def _scores(matrix: Any, lengths: Floats, folds: NDArray[np.int64]) -> tuple[Floats, Floats]:
    """Term weights, and each row's scores from weights that did not see it, as the trees will meet them."""
    rows_with = np.bincount(matrix.indices, minlength=matrix.shape[1])
    used = np.flatnonzero(rows_with > 1)
    rarity = (np.log(len(lengths) / rows_with[used]) + 1) / 5
    scaled = (matrix[:, used] @ sparse.diags(rarity)).tocsr()
    targets = [lengths, *((lengths > split).astype(float) for split in np.quantile(lengths, _SPLITS))]
    weights, scores = np.zeros((matrix.shape[1], len(targets))), np.zeros((len(lengths), len(targets)))
    for fold in range(_FOLDS):
        held = folds == fold
        seen = scaled[~held]
        fitted = np.column_stack([lsqr(seen, t[~held] - t.mean(), damp=1, iter_lim=30)[0] for t in targets])
        scores[held] = scaled[held] @ fitted
        weights[used] += fitted * rarity[:, None] / _FOLDS
    return weights, scores


def _boost(features: Floats, lengths: Floats, trees: int, **objective: object) -> lightgbm.Booster:
    settings = {
        "num_leaves": int(np.clip(len(lengths) // 200, 4, 31)),
        "min_data_in_leaf": int(np.clip(len(lengths) // 20, 3, 20)),
        "feature_fraction": 0.5,
        "verbosity": -1,
        "deterministic": True,
        "force_col_wise": True,
        "num_threads": 1,
    }
    return lightgbm.train(settings | objective, lightgbm.Dataset(features, lengths), trees)


def _upper(features: Floats, lengths: Floats, folds: NDArray[np.int64]) -> tuple[lightgbm.Booster, float]:
    """Trees cover the rows that they were fitted on better than new ones: an offset makes up for that."""
    misses: list[float] = []
    for fold in range(_FOLDS):
        held = folds == fold
        p90 = _boost(features[~held], lengths[~held], 40, objective="quantile", alpha=0.9, learning_rate=0.2)
        misses.extend(lengths[held] - p90.predict(features[held]))
        if len(misses) >= 1000:
            break
    return p90, float(np.quantile(misses, 0.9))


def train(prompts: Sequence[Prompt], output_tokens: Sequence[int]) -> Model:
    if len(prompts) < MIN_ROWS:
        raise InputError(f"training needs at least {MIN_ROWS} rows, and got {len(prompts)}")
    terms, measures = zip(*map(extract, prompts), strict=True)
    lengths = np.log1p(np.array(output_tokens, float))
    folds = np.random.default_rng(0).permutation(len(lengths)) % _FOLDS
    weights, scores = _scores(_term_matrix(terms), lengths, folds)
    features = np.column_stack([np.array(measures, float), scores])
    median = _boost(features, lengths, 110, objective="huber", alpha=0.5, learning_rate=0.2)
    p90, offset = _upper(features, lengths, folds)
    texts = [booster.model_to_string().encode() for booster in (median, p90)]
    return Model(list(MEASURES), weights.astype(np.float16), texts[0], texts[1], offset, len(lengths))
