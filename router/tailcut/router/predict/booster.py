"""One LightGBM model, through the library's C API: its Python wrapper costs several times the trees."""

import ctypes
import functools
import importlib.util
import weakref
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tailcut.core.errors import InputError

_FLOAT64 = 1


@functools.cache
def _library() -> ctypes.PyDLL:
    package = importlib.util.find_spec("lightgbm")
    assert package is not None
    try:
        library = ctypes.PyDLL(str(next(Path(str(package.origin)).parent.glob("lib/lib_lightgbm.*"))))
    except OSError as error:
        raise InputError(
            f"LightGBM needs OpenMP: install libgomp1 (Linux) or libomp (macOS). {error}"
        ) from None
    library.LGBM_GetLastError.restype = ctypes.c_char_p
    return library


def _check(result: int) -> None:
    if result:
        raise ValueError(_library().LGBM_GetLastError().decode(errors="replace"))


class Booster:
    """One LightGBM model, bound to the row of features that it reads."""

    def __init__(self, text: bytes, row: NDArray[np.float64]) -> None:
        """Each call predicts from what `row` then holds."""
        library, booster, config = _library(), ctypes.c_void_p(), ctypes.c_void_p()
        _check(
            library.LGBM_BoosterLoadModelFromString(text, ctypes.byref(ctypes.c_int()), ctypes.byref(booster))
        )
        weakref.finalize(self, library.LGBM_BoosterFree, booster)
        features = ctypes.c_int()
        _check(library.LGBM_BoosterGetNumFeature(booster, ctypes.byref(features)))
        if features.value != len(row):
            raise ValueError(f"a model takes {features.value} features, not {len(row)}")
        settings = b"num_threads=1 verbosity=-1"
        _check(
            library.LGBM_BoosterPredictForMatSingleRowFastInit(
                booster, 0, 0, -1, _FLOAT64, len(row), settings, ctypes.byref(config)
            )
        )
        weakref.finalize(self, library.LGBM_FastConfigFree, config)
        self._row, self._result = row, ctypes.c_double()
        self._predict = functools.partial(
            library.LGBM_BoosterPredictForMatSingleRowFast,
            config,
            ctypes.c_void_p(row.ctypes.data),
            ctypes.byref(ctypes.c_int64()),
            ctypes.byref(self._result),
        )

    def __call__(self) -> float:
        _check(self._predict())
        return self._result.value
