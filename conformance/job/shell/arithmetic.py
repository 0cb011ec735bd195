"""The shell's integer arithmetic."""

import operator
import re
from collections.abc import Callable

from conformance.job.shell.state import State
from conformance.job.shell.syntax import DEEPEST, NAME
from conformance.job.shell.unresolved import MARK, derived, is_resolved, mark

_RANGE = 1 << 64
_ASSIGNMENT = re.compile(rf"\s*({NAME})\s*(?:([-+*/%]?)=(?!=)(.*)|(\+\+|--)\s*)", re.DOTALL)
_SIDE_EFFECT = re.compile(r"(?<![<>=!])=(?!=)|<<=|>>=|(\b[A-Za-z_]\w*|\])\s*(\+\+|--)|(\+\+|--)\s*[A-Za-z_]")
# Valid, but not followed: bits, other bases, elements, commas, and a division that a condition guards.
_OUTSIDE = re.compile(r"(?<![&|])[&|](?![&|])|[~^,]|<<|>>|[0-9][#xX]|\)\[|[0-9]{19}|[&|?].*[/%] *\(0\)")


def _divide(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _power(a: int, b: int) -> int:
    if b < 0:
        raise ArithmeticError
    return pow(a, b, _RANGE)


# From the loosest to the tightest.
_LEVELS: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divide, "%": lambda a, b: a - b * _divide(a, b)},
    {"**": _power},
]
_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": operator.pos, "!": lambda a: int(not a)}


def calculate(expression: str, state: State, depth: int = 0) -> str:
    """The value of an expression whose `$` forms are expanded. Raises ArithmeticError where bash reports an error."""
    state.spend(len(expression) * 10)
    if depth > DEEPEST:
        raise ArithmeticError
    if assignment := _ASSIGNMENT.fullmatch(expression):
        name, sign, operand, step = assignment.groups()
        formula = f"{name} {step[0]} 1" if step else f"{name} {sign} ({operand})" if sign else operand
        before, after = calculate(name, state, depth + 1) if step else "", calculate(formula, state, depth + 1)
        state.set(name, [after, *(state.get(name) or [])[1:]])
        return before or after
    if _SIDE_EFFECT.search(re.sub(MARK, "0", expression)):
        state.give_up("an assignment inside arithmetic")
        return mark(expression, state.place)

    def value_of(found: re.Match[str]) -> str:
        values = [] if found[1] else state.get(found[0]) or state.missing(found[0])
        return found[1] or f"({calculate(''.join(values[:1]), state, depth + 1)})"

    numbers = re.sub(rf"({MARK}|[0-9]\w*)|{NAME}", value_of, expression)
    try:
        return derived(f"$(({expression}))", state.place, evaluate, numbers)
    except ArithmeticError:
        if is_resolved(numbers) and not _OUTSIDE.search(numbers):
            raise
        return mark(f"$(({expression}))", state.place)


def evaluate(text: str) -> str:
    try:
        return str(_up_to("", ["", *re.findall(r"\w+|\*\*|[<>=!]=|&&|\|\||\S", text.strip() or "0")[::-1]]))
    except (ValueError, RecursionError):
        raise ArithmeticError from None


def _up_to(closing: str, tokens: list[str]) -> int:
    """Takes an expression, and the token that ends it, from the end of `tokens`."""
    value = _binary(tokens, 0)
    if (token := tokens.pop()) == "?":
        first, second = _up_to(":", tokens), _up_to(closing, tokens)
        return first if value else second
    if token != closing:
        raise ArithmeticError
    return value


def _binary(tokens: list[str], level: int) -> int:
    if level == len(_LEVELS):
        return _operand(tokens)
    value = _binary(tokens, level + 1)
    while (sign := tokens[-1]) in _LEVELS[level]:
        value = _LEVELS[level][tokens.pop()](value, _binary(tokens, level if sign == "**" else level + 1))
        value = (value + _RANGE // 2) % _RANGE - _RANGE // 2
    return value


def _operand(tokens: list[str]) -> int:
    if (token := tokens.pop()) in _UNARY:
        return _UNARY[token](_operand(tokens))
    if token == "(":
        return _up_to(")", tokens)
    if not re.fullmatch("[0-9]{1,18}", token):
        raise ArithmeticError
    return int(token, 8 if token[0] == "0" else 10)
