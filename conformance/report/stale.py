"""A run that ends without a report must not leave an earlier run's in its place."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

_OPTIONS = ("--json", "--junit", "--html")
_RUN_NOTHING = {"-h", "--help", "--list"}


def remove_stale_reports(arguments: Sequence[str]) -> None:
    """Reads the words itself, since they may be ones that the command's parser refuses. Raises OSError."""
    if _RUN_NOTHING.intersection(arguments[: [*arguments, "--"].index("--")]):
        return
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
    reports = {option: Path(value) for option, value in pairwise(words) if option in _OPTIONS}
    scripts = {Path(word[1:]).resolve() for word in words if word.startswith("@")}
    for path in reports.values():
        # /dev/stdout may lead to a log.
        is_stream = path.absolute().parts[1:2] in (("dev",), ("proc",)) and path.is_symlink()
        if path.is_file() and not is_stream and path.resolve() not in scripts:
            try:
                path.resolve().unlink(missing_ok=True)
            except PermissionError:
                path.write_bytes(b"")
