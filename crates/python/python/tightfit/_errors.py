"""The exceptions that a job raises."""

from __future__ import annotations

from typing import Any


class Error(RuntimeError):
    """A job failed."""


class UsageError(Error, ValueError):
    """An option is unknown, or its value makes no sense."""


class WillNotFit(Error):
    """The job needs more memory than there is. `plan` has the remedies."""

    def __init__(self, message: str, plan: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.plan = plan or {}


class Stopped(Error):
    """The job was told to stop. A run that had begun its steps has saved them, and `resume=True` goes on."""


class Diverged(Error):
    """Training ruined the weights, as too high a learning rate does. The last good checkpoint is kept."""


def exception_for(error: dict[str, Any]) -> Error:
    """The exception for an error as the worker process describes it."""
    if error["exception"] == "WillNotFit":
        return WillNotFit(error["message"], error["plan"])
    classes = {kind.__name__: kind for kind in (Error, UsageError, Stopped, Diverged)}
    return classes[error["exception"]](error["message"])
