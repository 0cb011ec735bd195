"""What "equal" means. Each comparator names the worst element, and records how close it came to its bound."""

import math
import re
from collections.abc import Callable
from importlib import import_module
from types import ModuleType

import numpy
import torch
from torch import Tensor

import mindspeed_ref
from conformance import tolerances
from conformance.bounds import Bounded
from conformance.run import evidence
from conformance.run.subject import Subject
from conformance.run.unsupported import ARGUMENT_CHECKS, note_unsupported

_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Mismatch(AssertionError):
    """The implementation broke a contract."""


def bits(tensor: Tensor) -> Tensor:
    """The bit patterns of a tensor's elements, as integers on the host."""
    return tensor.detach().view(_INTEGER_OF_WIDTH[tensor.element_size()]).cpu()


def assert_identical(name: str, actual: Tensor | None, expected: Tensor, *, any_nan: bool = False) -> None:
    """For data that only moves: the same shape, dtype and bits. `any_nan` lets one NaN stand for another."""
    actual = _on_host(name, actual, expected.shape, expected.dtype)
    expected = expected.detach().cpu()
    differs = bits(actual) != bits(expected)
    if any_nan and differs.any():
        differs &= ~(actual.isnan() & expected.isnan())
    if differs.any():
        index = _position(differs)
        raise Mismatch(
            f"{name}: {int(differs.sum())} of {differs.numel()} elements differ; the first, at {list(index)}, is "
            f"{_with_bits(actual[index])} but must be {_with_bits(expected[index])} (bound: identical bits)"
        )


def assert_within(
    name: str, actual: Tensor | None, oracle: Tensor, bound: Bounded, dtype: torch.dtype, *, inf_as_nan: bool = False
) -> None:
    """For arithmetic: every element is within `bound.error` of the fp64 `oracle`, with NaN and Inf in the same places.

    `inf_as_nan` is for chains, in which equal formulas disagree on whether an infinite input ends as Inf or as NaN.
    """
    assert oracle.dtype == torch.float64, "the oracle runs in fp64"
    assert bound.error.shape == oracle.shape, f"the bound of {name} has the wrong shape"
    actual, oracle = _on_host(name, actual, oracle.shape, dtype).double(), oracle.detach()
    finite, special = oracle.isfinite(), ~actual.isfinite()
    same_special = special if inf_as_nan else (actual == oracle) | (actual.isnan() & oracle.isnan())
    judged = finite & bound.error.isfinite()
    misplaced = ~(finite | same_special) | (judged & special)
    if misplaced.any():
        index = _position(misplaced)
        raise Mismatch(
            f"{name}: NaN or Inf out of place in {int(misplaced.sum())} of {misplaced.numel()} elements; the first, "
            f"at {list(index)}, is {actual[index].item()!r} but must be {oracle[index].item()!r} "
            f"(bound: {bound.error[index].item():.3g})"
        )
    error = (actual - oracle).abs()
    shares = torch.where(judged & (error > 0), error / bound.error, 0.0)
    if not shares.numel():
        return
    index = _position(shares)
    assert_share(
        f"{name}: the worst element, at {list(index)}, is {actual[index].item()!r} for {oracle[index].item()!r}; error",
        error[index].item() if judged[index] else 0.0,
        bound.error[index].item() if judged[index] else 0.0,
        rule=f"element, {str(dtype).removeprefix('torch.')}",
    )


def assert_statistics(name: str, actual: Tensor | None, oracle: Tensor, reference: Tensor) -> None:
    """For arithmetic on at least `STATISTICAL_ROWS` random rows: about as accurate and unbiased as `reference`.

    `reference` is the formula run in the dtype under test, and `oracle` in fp64.
    """
    roundoff = tolerances.unit_roundoff(reference.dtype)
    oracle = oracle.detach()
    assert oracle.isfinite().all(), f"statistics of {name} need finite data"
    assert oracle.any(), f"statistics of {name} need non-zero data"
    error = _on_host(name, actual, oracle.shape, reference.dtype).double() - oracle
    reference_error = reference.detach().cpu().double() - oracle

    allowed = tolerances.RMS_ERROR_MULTIPLE * _floored_rms(reference_error, oracle, reference.dtype)
    assert_share(f"{name}: RMS error", rms(error), allowed, rule="RMS error")

    bias, standard_error = _scale_bias(error, oracle)
    allowed = max(
        tolerances.BIAS_FLOOR_IN_ROUNDOFFS * roundoff,
        tolerances.BIAS_REFERENCE_MULTIPLE * abs(_scale_bias(reference_error, oracle)[0]),
        tolerances.BIAS_STANDARD_ERRORS * standard_error,
    )
    assert_share(f"{name}: scale bias", abs(bias), allowed, rule="scale bias")


def usual_training_error(stock: Tensor, exact: Tensor, dtype: torch.dtype) -> float:
    """The RMS error of stock Megatron in `dtype`, against `exact`, which is its result in fp32."""
    return _floored_rms(stock - exact, exact, dtype)


def allowed_training_error(stock: Tensor, exact: Tensor, dtype: torch.dtype, like: Tensor | None = None) -> float:
    """`like` holds more of stock's errors of the same size. It is used where `stock` has too few to show that size."""
    usual, elements = usual_training_error(stock, exact, dtype), exact.numel()
    if like is not None and elements < tolerances.TRAINING_SAMPLE_SIZE:
        usual, elements = max(usual, rms(like)), like.numel()
    by_chance = min(tolerances.training_error_multiple(elements) * usual, tolerances.TRAINING_CHANCE_CAP * rms(exact))
    return max(tolerances.TRAINING_ERROR_MULTIPLE * usual, by_chance)


def assert_share(what: str, error: float, bound: float, *, rule: str = "other") -> None:
    """Holds one error to its bound. NaN fails. `rule` names the kind of bound in the report."""
    share = 0.0 if error == 0 else error / bound if bound > 0 else math.inf
    if math.isfinite(share):
        evidence.current().note_error(share)
        evidence.current().note_closeness(rule, share)
    if not share <= 1:
        raise Mismatch(f"{what} {error:.3g} exceeds its bound {bound:.3g} ({share:.3g} times)")


def assert_same_error(subject: Subject, argument: str, call: Callable[[ModuleType], object]) -> None:
    """`call(package)` is refused by both sides, with the same type of error, and both name `argument`."""
    if not subject.is_ours and ARGUMENT_CHECKS in getattr(subject.impl, "UNSUPPORTED", ()):
        note_unsupported(ARGUMENT_CHECKS)
        return
    # The rest of that list is about good arguments.
    impl = import_module(subject.settings.impl)
    expected, actual = _refusal(call, mindspeed_ref), _refusal(call, impl)
    for package, error in ((mindspeed_ref, expected), (impl, actual)):
        if error is None:
            raise Mismatch(f"{package.__name__} accepted a bad {argument}")
        if not re.search(rf"(?<!\w){re.escape(argument)}(?!\w)", str(error)):
            raise Mismatch(f"{package.__name__} raised {error!r}, which does not name {argument}") from error
    if not isinstance(actual, type(expected)):
        raise Mismatch(f"a bad {argument} raised {actual!r}, but the reference raises {expected!r}") from actual


def assert_saving(
    subject: Subject, feature: str, what: str, *, baseline: int, measured: int, at_most: float | None = None
) -> None:
    """Reports a saving for any implementation, and holds `mindspeed_npu` to it.

    `measured` must be at most the share `at_most` of `baseline`, or without `at_most` just below it.
    """
    assert baseline > 0, f"nothing to save: the baseline of {what} is {baseline}"
    saving = evidence.Saving(feature, what, int(baseline), int(measured))
    evidence.current().savings.append(saving)
    if subject.is_ours and at_most:
        evidence.current().note_closeness(f"saving, {what}", saving.share / at_most)
    if subject.is_ours and (saving.share >= 1 if at_most is None else saving.share > at_most):
        limit = "below 1" if at_most is None else f"at most {at_most:.4g}"
        raise Mismatch(f"{what}: {measured} against {baseline} is a share of {saving.share:.4g}, but must be {limit}")


def rms(tensor: Tensor) -> float:
    return tensor.detach().cpu().double().square().mean().sqrt().item()


def _floored_rms(error: Tensor, exact: Tensor, dtype: torch.dtype) -> float:
    """A baseline that happens to be exact must not forbid a rounding."""
    return max(rms(error), tolerances.RMS_FLOOR_IN_ROUNDOFFS * tolerances.unit_roundoff(dtype) * rms(exact))


def _scale_bias(error: Tensor, oracle: Tensor) -> tuple[float, float]:
    """The slope of the error against the exact value, and its standard error.

    Rows are the samples, because the elements of a row share roundings, such as that of a norm's scale.
    """
    width = oracle.shape[-1] if oracle.dim() > 1 else 1
    products, squares = ((oracle * factor).reshape(-1, width).sum(1) for factor in (error, oracle))
    bias = products.sum() / squares.sum()
    return bias.item(), ((products - bias * squares).square().sum().sqrt() / squares.sum()).item()


def _refusal(call: Callable[[ModuleType], object], package: ModuleType) -> Exception | None:
    try:
        call(package)
    except (ValueError, TypeError, RuntimeError, LookupError) as error:
        return error
    return None


def _on_host(name: str, actual: Tensor | None, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    if not isinstance(actual, Tensor):
        raise Mismatch(f"{name} is {actual!r}, but must be a {dtype} tensor of shape {list(shape)}")
    if (actual.shape, actual.dtype) != (shape, dtype):
        raise Mismatch(f"{name} is {actual.dtype} {list(actual.shape)}, but must be {dtype} {list(shape)}")
    return actual.detach().cpu()


def _position(scores: Tensor) -> tuple[int, ...]:
    """The index of the first largest element."""
    return tuple(int(axis) for axis in numpy.unravel_index(int(scores.double().argmax()), scores.shape))


def _with_bits(element: Tensor) -> str:
    width = element.element_size()
    return f"{element.item()!r} (0x{int(bits(element)) % 256**width:0{2 * width}X})"
