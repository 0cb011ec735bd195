"""The shell's integer arithmetic."""

import operator
import re
from collections.abc import Callable

from tree_sitter import Node

from conformance.job.shell.syntax import Source
from conformance.job.shell.unresolved import is_resolved, marks, unknown
from conformance.job.shell.variables import Variables

_BITS = 64
_DEEPEST = 16
_ASSIGNMENT = re.compile(r"\s*([A-Za-z_]\w*)\s*(?:([-+*/%]?)=(?!=)(.*)|(\+\+|--)\s*)", re.DOTALL)


def _divide(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _power(a: int, b: int) -> int:
    if b < 0:
        raise ValueError("negative exponent")
    return pow(a, b, 1 << _BITS)


_BINARY: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "%": lambda a, b: a - b * _divide(a, b),
    "**": _power,
    "<<": lambda a, b: a << b % _BITS,
    ">>": lambda a, b: a >> b % _BITS,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "&&": lambda a, b: bool(a and b),
    "||": lambda a, b: bool(a or b),
}
_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": operator.pos, "!": operator.not_}


def calculate(expression: str, variables: Variables, depth: int = 0) -> str:
    """The value of an expression whose `$` forms are expanded already, or a mark for what it lacks."""
    if assignment := _ASSIGNMENT.fullmatch(expression):
        name, sign, operand, step = assignment.groups()
        formula = f"{name} {step[0]} 1" if step else f"{name} {sign} ({operand})" if sign else operand
        before, after = variables.text(name), calculate(formula, variables, depth)
        variables.set(name, [after])
        return before if step else after
    if not is_resolved(expression):
        return marks(expression)[0]
    # The grammar is sure of an operator only with spaces around it.
    tokens = re.findall(r"\w+|\*\*|<<|>>|[<>=!]=|&&|\|\||\S", expression)
    for index, token in enumerate(tokens):
        if token.isidentifier():
            value = calculate(variables.text(token), variables, depth + 1) if depth < _DEEPEST else unknown(f"${token}")
            if not is_resolved(value):
                return value
            tokens[index] = f"( {value} )"
    source = Source.parse("arithmetic", f"x=$(( {' '.join(tokens) or 0} ))")
    try:
        if source.first_error():
            raise ValueError(expression)
        return str(_evaluate(source, source.expansions[len("x=")]))
    except (ValueError, LookupError, ZeroDivisionError):
        return unknown(f"$(({expression}))")


def _evaluate(source: Source, node: Node) -> int:
    if node.type == "number":
        text = source.text(node)
        return int(text, 8 if re.fullmatch(r"-?0\d+", text) else 0)
    operands = [_evaluate(source, child) for child in node.named_children]
    sign = next((source.text(child) for child in node.children if not child.is_named), "")
    if node.type == "ternary_expression":
        value = operands[1] if operands[0] else operands[2]
    elif node.type == "binary_expression":
        value = _BINARY[sign](*operands)
    elif node.type == "unary_expression":
        value = _UNARY[sign](*operands)
    else:
        (value,) = operands
    return (value + (1 << _BITS - 1)) % (1 << _BITS) - (1 << _BITS - 1)
