"""The layer lists of `--compress-activation`, such as `1-3,5`."""

import re

_ITEM = re.compile(r"\s*([0-9]+)\s*(?:-\s*([0-9]+)\s*)?")


def parse_layer_ranges(spec: str) -> list[range] | None:
    """Returns the global layer numbers, from 1, that `spec` lists: none for "", and None, meaning all, for "0"."""
    if spec.strip() == "0":
        return None
    return [_parse_item(item, spec) for item in spec.split(",")] if spec.strip() else []


def _parse_item(item: str, spec: str) -> range:
    match = _ITEM.fullmatch(item)
    if not match:
        problem = f"{item!r} is neither a layer number nor a range; write a list like 1-3,5"
    else:
        first, last = int(match[1]), int(match[2] or match[1])
        if 1 <= first <= last:
            return range(first, last + 1)
        problem = "layers count from 1, and 0 alone means all" if first == 0 else f"{item!r} is reversed"
    raise ValueError(f"compress_activation (--compress-activation) is {spec!r}: {problem}")
