"""The predictor folder. It holds data only, so opening one runs no code.

manifest.json   the format's version, the names of the measures, and a checksum of each other file
terms.npz       `weights`: for each term hash, its weight in each linear score
median.txt.gz   LightGBM models of log(1 + output tokens), over the measures and then the scores
p90.txt.gz
"""

import gzip
import hashlib
import io
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from tailcut.core.errors import InputError
from tailcut.core.files.text import read_text
from tailcut.router.predict.features import MEASURES, TERM_BITS

FORMAT_VERSION = 1
SHIPPED = Path(__file__).with_name("shipped")
BLANK = Path(__file__).with_name("blank")
"""It was trained on no text, and expects every answer alike."""
_FILES = ("terms.npz", "median.txt.gz", "p90.txt.gz")


class Source(msgspec.Struct):
    """Where some of the rows came from."""

    name: str
    repository: str
    licence: str
    answers_by: str


@dataclass
class Model:
    """The contents of a predictor folder."""

    measures: list[str]
    weights: NDArray[np.float16]
    median: bytes
    p90: bytes
    p90_offset: float
    rows: int
    obedience: float
    """The share of a demanded length that three answers in four reach. No median is below it."""
    sources: list[Source] = field(default_factory=list)

    def __post_init__(self) -> None:
        if (
            self.weights.ndim != 2
            or len(self.weights) != 1 << TERM_BITS
            or set(self.measures) - set(MEASURES)
        ):
            raise ValueError("it has features that this release does not know; upgrade Tailcut to read it")


class _Versioned(msgspec.Struct):
    version: int


class _Manifest(_Versioned, omit_defaults=True):
    measures: list[str]
    p90_offset: float
    rows: int
    obedience: float
    sha256: dict[str, str]
    sources: list[Source] = []


def files_of(model: Model) -> dict[str, bytes]:
    terms = io.BytesIO()
    np.savez_compressed(terms, weights=model.weights)
    contents = (terms.getvalue(), gzip.compress(model.median, mtime=0), gzip.compress(model.p90, mtime=0))
    files = dict(zip(_FILES, contents, strict=True))
    sums = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    manifest = _Manifest(
        FORMAT_VERSION, model.measures, model.p90_offset, model.rows, model.obedience, sums, model.sources
    )
    files["manifest.json"] = msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"
    return files


def write(files: Mapping[str, bytes], folder: Path) -> None:
    own = os.urandom(4).hex()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Everything is written before anything is replaced, so that a full disk leaves the old model whole.
        for name, data in files.items():
            (folder / f".{name}.{own}").write_bytes(data)
        for name in files:
            (folder / f".{name}.{own}").replace(folder / name)
    except OSError as error:
        raise InputError(f"cannot write the predictor to {folder}: {error.strerror}") from None


def model_of(files: Mapping[str, bytes]) -> Model:
    """Raises ValueError."""
    if (version := msgspec.json.decode(files["manifest.json"], type=_Versioned).version) > FORMAT_VERSION:
        raise ValueError(f"its format version is {version}; upgrade Tailcut to read it")
    manifest = msgspec.json.decode(files["manifest.json"], type=_Manifest)
    for name in _FILES:
        # LightGBM's parser can crash the process on a damaged model.
        if hashlib.sha256(files.get(name, b"")).hexdigest() != manifest.sha256.get(name):
            raise ValueError(
                f"{name} is missing" if name not in files else f"{name} is damaged: its checksum is wrong"
            )
    weights = np.load(io.BytesIO(files["terms.npz"]), allow_pickle=False)["weights"]
    median, p90 = (gzip.decompress(files[name]) for name in _FILES[1:])
    return Model(
        manifest.measures,
        weights,
        median,
        p90,
        manifest.p90_offset,
        manifest.rows,
        manifest.obedience,
        manifest.sources,
    )


def load(folder: Path) -> Model:
    try:
        files = {name: (folder / name).read_bytes() for name in _FILES if (folder / name).exists()}
        return model_of(files | {"manifest.json": read_text(folder / "manifest.json", 1 << 20).encode()})
    except (OSError, ValueError, InputError) as error:
        raise InputError(f"{folder} is not a usable predictor folder: {error}") from None
