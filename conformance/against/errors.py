"""What stops a check, and is no fault of the MindSpeed under test."""

import errno
import traceback

from conformance.emulator import MissingModelError

_THEIRS = ("mindspeed", "mindspeed_llm", "megatron")
_DISTRIBUTIONS = {"google": "protobuf", "yaml": "pyyaml", "sklearn": "scikit-learn", "PIL": "pillow"}
_EXHAUSTED = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


class AgainstError(ValueError):
    """What `--against` or `--megatron` names cannot be used. The message says why, and what to do."""


class NoStandInError(NotImplementedError):
    """MindSpeed called compiled code of its own that we have no stand-in for."""


def why_not_checked(error: BaseException | None) -> str | None:
    """What we or this environment lack, if that led to `error`. None means that the error is MindSpeed's own."""
    seen, is_handled = set(), False
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, (AgainstError, NoStandInError, MissingModelError)):
            return str(error)
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in _EXHAUSTED):
            return f"This machine ran short: {str(error) or 'out of memory'}."
        if isinstance(error, ImportError) and not is_handled and (reason := _lacking_package(error)):
            return reason
        # A fallback for an optional package runs in its handler, and a fault there is not for want of the package.
        is_handled |= not error.__cause__ and not _is_deliberate(error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return None


def _is_deliberate(error: BaseException) -> bool:
    """Whether a `raise` statement made it."""
    return any((frame.line or "").startswith("raise ") for frame in traceback.extract_tb(error.__traceback__)[-1:])


def _lacking_package(error: ImportError) -> str | None:
    package = (error.name or "").partition(".")[0]
    if not package or package in _THEIRS:
        return None
    if not isinstance(error, ModuleNotFoundError):
        return f"The {package} of this Python does not fit MindSpeed: {error}"
    advice = f"Install {_DISTRIBUTIONS.get(package, package)} beside mindspeed-verify."
    advice = '`pip install ".[npu,mindspeed]"` brings it, and needs no card.' if package == "torch_npu" else advice
    return f"MindSpeed imports {error.name}, which this Python does not have. {advice}"
