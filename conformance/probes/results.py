"""Compares what a probe saw with what it expected: here, and in the last lines of its reproducer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from conformance import tolerances
from conformance.compare import Mismatch, assert_identical, assert_share, rms


def compare(what: str, got: object, expected: object) -> None:
    if not isinstance(expected, Tensor) or not isinstance(got, Tensor):
        if isinstance(got, Tensor) or isinstance(expected, Tensor) or got != expected:
            raise Mismatch(f"{what}: {shown(got)}, but must be {shown(expected)}")
    elif _is_formula(got, expected):
        assert_share(f"{what}: RMS error", rms(got - expected), _allowed(got) * rms(expected), rule="probe")
    else:
        assert_identical(what, got, expected, any_nan=True)


def assertion(what: str, got: object, expected: object) -> str:
    if isinstance(got, Tensor) and isinstance(expected, Tensor) and _is_formula(got, expected):
        holds = f"(got.cpu() - expected).norm() <= {_allowed(got):.2g} * expected.norm()"
    elif isinstance(expected, Tensor):
        holds = "got is not None and got.cpu().equal(expected.cpu())"
    else:
        holds = "got is None" if expected is None else "got == expected"
    return f"got, expected = seen[{what!r}]\nassert {holds}, (got, expected)"


def assertion_between_runs(what: str, flags: Sequence[str]) -> str:
    return (
        f"# Run this without {' '.join(flags)} first, which saves what is expected.\n"
        f"got, file = seen[{what!r}].detach().cpu(), f'expected-{{torch.distributed.get_rank()}}.pt'\n"
        f"if {flags[0].split()[0]!r} not in __import__('sys').argv:\n"
        "    torch.save(got, file)\n"
        "assert got.equal(torch.load(file)), (got, torch.load(file))"
    )


def shown(value: object, other: object = None) -> str:
    """Of a tensor, three elements, from the first that is far from the other's."""
    if not isinstance(value, Tensor):
        return repr(value)
    values, first = value.flatten().double(), 0
    if isinstance(other, Tensor) and other.shape == value.shape:
        distance = (values - other.flatten().double()).abs().nan_to_num(torch.inf, torch.inf)
        first = int((distance >= distance.max() / 2).byte().argmax())
    elements = [f"{each:.6g}" for each in values[first : first + 3].tolist()]
    return f"[{', '.join(['...'] * (first > 0) + elements + ['...'] * (first + 3 < len(values)))}]"


def _is_formula(got: Tensor, expected: Tensor) -> bool:
    return expected.dtype == torch.float64 and got.shape == expected.shape


def _allowed(got: Tensor) -> float:
    return max(tolerances.PROBE_ERROR_IN_ROUNDOFFS * tolerances.unit_roundoff(got.dtype), tolerances.PROBE_ERROR_FLOOR)
