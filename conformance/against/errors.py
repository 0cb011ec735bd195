"""What stops a check, and is no fault of the MindSpeed under test."""

from conformance.emulator import MissingModelError

_THEIRS = ("mindspeed", "mindspeed_llm", "megatron")
_DISTRIBUTIONS = {"google": "protobuf", "yaml": "pyyaml", "sklearn": "scikit-learn", "PIL": "pillow"}


class AgainstError(ValueError):
    """What `--against` or `--megatron` names cannot be used. The message says why, and what to do."""


class NoStandInError(NotImplementedError):
    """MindSpeed called compiled code of its own that we have no stand-in for."""


def why_not_checked(error: BaseException | None) -> str | None:
    """What we or this environment lack, if that led to `error`. None means that the error is MindSpeed's own."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, (AgainstError, NoStandInError, MissingModelError)):
            return str(error)
        if isinstance(error, ModuleNotFoundError) and error.name:
            package = error.name.partition(".")[0]
            if package not in _THEIRS:
                return (
                    f"MindSpeed imports {error.name}, which this Python does not have. "
                    f"Install {_DISTRIBUTIONS.get(package, package)} beside mindspeed-verify."
                )
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return None
