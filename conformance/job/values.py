"""Parsers for the values of flags. Each raises ValueError with what the value should have been."""

import ast
import math
from collections.abc import Callable
from difflib import get_close_matches

_MOST_LAYERS = 4096
_LARGEST_COUNT = 2**40


class UnmodelledValue(Exception):
    """The value may be right for some fork of Megatron, but the check cannot follow it."""

    def __init__(self, suggestion: str | None) -> None:
        self.suggestion = suggestion


def integer(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ValueError("a whole number") from None


def count(text: str) -> int:
    if not 1 <= integer(text) <= _LARGEST_COUNT:
        raise ValueError("a whole number from 1 up")
    return int(text)


def count_or_zero(text: str) -> int:
    if integer(text) < 0:
        raise ValueError("a whole number from 0 up")
    return int(text)


def count_or_none_at_zero(text: str) -> int | None:
    return count_or_zero(text) or None


def every_so_many(text: str) -> int:
    """Megatron also takes a list with an entry for each layer."""
    if not text.isdecimal():
        raise UnmodelledValue(None)
    return count(text)


def window(text: str) -> tuple[int, ...]:
    sides = tuple(map(integer, text.strip("()").split(",")))
    if len(sides) != 2:
        raise ValueError("two counts of keys, such as 127,0")
    return sides


def layer_count(text: str) -> int:
    if count(text) > _MOST_LAYERS:
        raise ValueError(f"at most {_MOST_LAYERS}")
    return int(text)


def number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError("a number from 0 up, such as 0.1 or 1e-5")
    return value


def signed_number(text: str) -> float:
    return -number(text[1:]) if text.startswith("-") else number(text)


def fraction(text: str) -> float:
    if number(text) >= 1:
        raise ValueError("a number from 0 to below 1")
    return float(text)


def capacity_factor(text: str) -> float | None:
    """Megatron takes a negative factor for none."""
    return factor if (factor := signed_number(text)) >= 0 else None


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            close = get_close_matches(text.lower(), [choice.lower() for choice in choices], 1, 0.8)
            raise UnmodelledValue(next((choice for choice in choices if choice.lower() in close), None))
        return text

    return parse


def layer_pattern(text: str) -> int | list[int]:
    """`--moe-layer-freq`: every so many layers, or a list such as `[0]*3+[1]*58`."""
    try:
        pattern = _pattern_of(ast.parse(text.strip().strip("\"'"), mode="eval").body)
    except (SyntaxError, TypeError, RecursionError, ValueError):
        raise ValueError("a whole number, or a list of zeros and ones such as [0]*3+[1]*58") from None
    return pattern


def _pattern_of(node: ast.expr) -> int | list[int]:
    match node:
        case ast.Constant(value=int(value)):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(value))):
            return -value
        case ast.List(elts=elements) if all(_pattern_of(element) in (0, 1) for element in elements):
            return [int(_pattern_of(element) == 1) for element in elements]
        case ast.BinOp(left=left, op=ast.Add() | ast.Mult() as sign, right=right):
            a, b = _pattern_of(left), _pattern_of(right)
            if all((len(side) if isinstance(side, list) else side) <= _MOST_LAYERS for side in (a, b)):
                return a + b if isinstance(sign, ast.Add) else a * b  # type: ignore[operator]
    raise ValueError(ast.dump(node))
