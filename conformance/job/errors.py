"""The errors that a user can cause."""

from collections.abc import Sequence


class JobError(ValueError):
    """The job cannot be checked. The message names the flags or the line."""


class ImpossibleJob(JobError):
    """It was read, and Megatron or the adaptor would refuse it."""

    def __init__(self, message: str, partial: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.partial = list(partial)
