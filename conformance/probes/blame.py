"""Tells MindSpeed's faults from what it lacks, what it refuses, and what we or this Python lack."""

import functools
import pkgutil
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any
from unittest import SkipTest

from conformance.against import why_not_checked
from conformance.probes.program import start
from conformance.report.model import ABSENT
from conformance.run.unsupported import CaseLeftOut

_OURS = Path(__file__).parents[1]


def started(flags: tuple[str, ...], seams: Sequence[str] = ()) -> Any:
    """Megatron's config, once MindSpeed runs under `flags` and has put its own code at each dotted name in `seams`."""
    if isinstance(outcome := _start_once(flags), Exception):
        raise outcome
    for seam in seams:
        if not _is_replaced(seam):
            raise SkipTest(f"{ABSENT}: MindSpeed's own {seam}")
    return outcome


@functools.cache
def _start_once(flags: tuple[str, ...]) -> Any:
    """The config, or the error. A second attempt would meet a Megatron that is half patched."""
    try:
        with redirect_stderr(complaints := StringIO()), only_their_errors():
            return start(flags)
    except SystemExit:
        unknown = re.search(r"error: (?:unrecognized arguments:|argument) (.*)", complaints.getvalue())
        return SkipTest(f"{ABSENT}: {unknown[1]}" if unknown else f"it exits: {complaints.getvalue()[-200:].strip()}")
    except SkipTest as reason:
        return SkipTest(str(reason))
    except Exception as error:  # noqa: BLE001 - the caller raises it
        innermost = traceback.extract_tb(error.__traceback__)[-1]
        if isinstance(error, AssertionError) or (_is_theirs(innermost.filename) and _is_deliberate(innermost)):
            return SkipTest(f"its flags are refused: {error}")
        # MindSpeed's wrappers surround all of Megatron's start, so only the innermost frame tells.
        return error if _is_theirs(innermost.filename) else SkipTest(f"Megatron does not start here: {error!r}")


def _is_deliberate(frame: traceback.FrameSummary) -> bool:
    return (frame.line or "").startswith("raise ")


@contextmanager
def only_their_errors() -> Iterator[None]:
    """Any other error leaves the case unjudged, with its reason."""
    try:
        yield
    except SkipTest:
        raise
    except Exception as error:
        if reason := why_not_checked(error):
            raise CaseLeftOut(reason) from error
        if isinstance(error, ImportError) and (error.name or "").startswith("megatron"):
            raise CaseLeftOut(f"this Megatron does not fit: {error}") from error
        innermost = traceback.extract_tb(error.__traceback__)[-1]
        if Path(innermost.filename).match("megatron/core/extensions/transformer_engine.py"):
            raise CaseLeftOut(f"{ABSENT}: MindSpeed's own layers in Transformer Engine's place") from error
        # torch's operators and autograd have no frames, and raise RuntimeError for what MindSpeed left them.
        if Path(innermost.filename).is_relative_to(_OURS) and not isinstance(error, RuntimeError):
            raise CaseLeftOut(f"our {Path(innermost.filename).name} does not fit this MindSpeed: {error!r}") from error
        raise


def _is_theirs(filename: str) -> bool:
    folders = getattr(sys.modules.get("mindspeed"), "__path__", ())
    return any(Path(filename).is_relative_to(folder) for folder in folders)


def _is_replaced(seam: str) -> bool:
    try:
        found = pkgutil.resolve_name(seam)
    except (ImportError, AttributeError):
        return False
    # A wrapper takes the wrapped function's `__module__`, but not its code.
    code = getattr(found, "__code__", None)
    return _is_theirs(code.co_filename) if code else getattr(found, "__module__", "").startswith("mindspeed.")
