"""The flags that a user has given an engine, which win over Tailcut's and must be understood."""

import re
from collections.abc import Iterable

_LONG_NAMES = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-asc": "--api-server-count",
    "-q": "--quantization",
    "-sc": "--speculative-config",
}
_MULTIPLES = {"": 1, "k": 10**3, "K": 1 << 10, "m": 10**6, "M": 1 << 20, "g": 10**9, "G": 1 << 30}
_number = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?)([kKmMgG]?)").fullmatch


class Flags:
    """As vLLM reads them: with dashes or underscores, with or without `=`, and the last of two counts."""

    def __init__(self, words: Iterable[str]) -> None:
        self._values: dict[str, list[str]] = {}
        values: list[str] = []
        for word in words:
            if word.startswith("-") and not word[1:].isdecimal():
                flag, is_joined, value = word.partition("=")
                flag = flag.partition(".")[0].replace("_", "-")
                values = self._values[_LONG_NAMES.get(flag, flag)] = [value] if is_joined else []
            else:
                values.append(word)

    def __contains__(self, flag: str) -> bool:
        return flag in self._values

    def settle(self, flag: str) -> bool:
        """Whether they have it, or its opposite."""
        name = flag.removeprefix("--").removeprefix("no-")
        return f"--{name}" in self or f"--no-{name}" in self

    def values(self, flag: str) -> list[str]:
        return self._values.get(flag, [])

    def number(self, flag: str) -> int | None:
        """None unless it is a number above zero. As in vLLM, 32k is 32,000 and 32K is 32,768."""
        if (given := _number("".join(self.values(flag)).strip())) is None:
            return None
        return int(float(given[1]) * _MULTIPLES[given[2]]) or None
