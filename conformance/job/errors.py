"""The one error that a user can cause."""


class JobError(ValueError):
    """The job cannot be read, or could not run at any size. The message names the flags or the line."""
