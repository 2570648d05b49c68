"""Clean-up that must go on whatever one step raises."""

from collections.abc import Callable
from typing import Any


class _Failure:
    """Raises when dropped, which is Python's only public road to `sys.unraisablehook`."""

    def __init__(self, error: BaseException) -> None:
        self._errors = [error]

    def __del__(self) -> None:
        raise self._errors.pop()


def report_unraisable(error: BaseException) -> None:
    _Failure(error)


def call_unraisably(step: Callable[..., object], *arguments: Any) -> None:
    """Call `step`, and send any exception to `sys.unraisablehook`."""
    try:
        step(*arguments)
    except Exception as error:
        report_unraisable(error)
