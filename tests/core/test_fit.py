import numpy as np
import pytest

from tailcut.core.fit import Fit


def feed(fit, true, rows, wild_every=0):
    rng = np.random.default_rng(0)
    for row in range(1, rows + 1):
        terms = rng.lognormal(0, 1, len(true))
        wild = 100 if wild_every and row % wild_every == 0 else 1
        fit.observe(terms.tolist(), float(terms @ true * rng.lognormal(0, 0.05) * wild))


def test_one_row_gives_the_prior_its_scale():
    fit = Fit([1, 2])
    fit.observe([1, 0], 50)
    assert fit.coefficients == pytest.approx([50, 100], rel=0.05)


def test_wild_rows_move_it_little_and_nothing_is_negative():
    feed(fit := Fit([1, 1, 1]), [5, 0.5, 0], 500, wild_every=15)
    assert fit.coefficients == pytest.approx([5, 0.5, 0], rel=0.1, abs=0.05)
    assert min(fit.coefficients) >= 0
    assert fit.error < 0.06


@pytest.mark.parametrize("after", [[6, 12], [0.5, 0.3]])
def test_it_follows_a_change_within_200_rows(after):
    feed(fit := Fit([1, 1]), [2, 1], 3000)
    feed(fit, after, 200)
    assert fit.coefficients == pytest.approx(after, rel=0.25)
