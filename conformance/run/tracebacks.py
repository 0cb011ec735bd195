"""Reads failures that arrive as text, from pytest or from a rank."""

import re

# A RankFailure only wraps the errors of the ranks.
_ERROR_LINE = re.compile(r"^(?:E +)*(?:\w+\.)*(?:Mismatch: (.+)|(\w+(?:Error|Exception)(?:: .+|$)))", re.MULTILINE)


def error_line(failure: str) -> str | None:
    """What the first exception says."""
    return (found[1] or found[2]) if (found := _ERROR_LINE.search(failure)) else None


def last_line_in(package: str, failure: str) -> str | None:
    """The innermost line of `package` that led to the first exception, as `package/file.py:12`."""
    frames = failure[: found.start()] if (found := _ERROR_LINE.search(failure)) else failure
    lines = re.findall(rf'(?:.*[/"]|^)({package}/[\w/]+\.py)(?:", line |:)(\d+)', frames, re.MULTILINE)
    return ":".join(lines[-1]) if lines else None
