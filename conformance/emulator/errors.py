"""What the emulator raises."""


class EmulatorError(RuntimeError):
    """The emulator cannot run here. The message is one sentence that says what to do."""


class MissingModelError(NotImplementedError):
    """An operator launched a kernel, and nothing says what its values are."""


class RefusedError(RuntimeError):
    """A call lies outside what CANN or HCCL documents as supported."""


class RaceError(RuntimeError):
    """A read, write or free is not ordered after an earlier use of the same memory."""
