"""Holds a JSON document of today to the keys and types of a stored one. The tests that run each command call it."""

import json
from pathlib import Path

FOLDER = Path(__file__).parent / "f0c7486"
# Their keys are data, such as the names of packages.
_MAPS = ("versions", "counts", "share_by_rule", "losses", "samples")


def stored(name):
    return json.loads((FOLDER / name).read_text("utf-8"))


def _places(value, path=""):
    """Each path, and again with its type. A null shows only that its key is there."""
    yield path, None
    if value is not None:
        yield path, "number" if type(value) in (int, float) else type(value).__name__
    if isinstance(value, list):
        for item in value:
            yield from _places(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _places(item, f"{path}.{'*' if path.endswith(_MAPS) else key}")


def assert_keeps_keys(document, name):
    lost = set(_places(stored(name))) - set(_places(document))
    assert not lost, f"{name} has what today's document lacks: {sorted(lost, key=str)}"
