"""What a predictor has learned in service: whole, to be stored, and a lesson at a time, to be shared."""

import msgspec

from tailcut.router.predict.calibration import Offsets
from tailcut.router.predict.example import Packed

STATE_FILE = "learned.msgpack"
STATE_VERSION = 1

Generation = tuple[int, str]
"""Names a trained model. Routers keep the later of two, and a random name settles a tie."""
UNTRAINED: Generation = (0, "")


class _Versioned(msgspec.Struct):
    version: int


class State(_Versioned):
    """The contents of the state file."""

    base: bytes
    """The manifest of the user's model, `blank`, or nothing for the shipped one. The rest builds on it."""
    model: dict[str, bytes]
    overall: Offsets
    groups: dict[int, Offsets]
    sample: list[msgspec.Raw]
    bounds: dict[str, int]
    generation: Generation = (1, "")
    """That of `model`, if there is one."""

    @classmethod
    def read(cls, data: bytes) -> "State":
        """Raises ValueError."""
        if (version := msgspec.msgpack.decode(data, type=_Versioned).version) > STATE_VERSION:
            raise ValueError(f"its format version is {version}; upgrade Tailcut to read it")
        return msgspec.msgpack.decode(data, type=cls)


class Lesson(msgspec.Struct):
    """What one router tells the others. The rules of `peers/messages.py` hold for it."""

    base: int
    """A checksum of the state's `base`."""
    generation: Generation
    sample_size: int
    overall: Offsets
    groups: dict[int, Offsets]
    """Those that have changed."""
    examples: list[Packed]
    """Some of the latest."""
