"""The error that a user can fix."""

import importlib.util


class InputError(Exception):
    """Bad input or set-up. The message names the cause, and is shown without a traceback."""


def require_extra(extra: str, *modules: str) -> None:
    """Raise an error that names `extra` unless all of `modules` are installed."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise InputError(
                f"this needs the '{extra}' extra, and {module} is not installed: install tailcut[{extra}] "
                f"from where you installed Tailcut (in a checkout: pip install '.[{extra}]')"
            )
