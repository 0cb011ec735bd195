"""The trial that a device's kernels must pass: each kind of wrong kernel fails it, under its own name."""

from itertools import product

import pytest
import torch

from mindspeed_npu.backends.masters import portable
from mindspeed_npu.backends.masters.trial import first_disagreement

TILE = 64


def verdict(**broken):
    kernels = {"split": portable.split, "merge": portable.merge, "adamw": portable.adamw, **broken}
    return first_disagreement(**kernels, device=torch.device("cpu"), tile=TILE)


def test_right_kernels_pass_under_any_default_device_and_no_random_number_is_drawn():
    state = torch.get_rng_state()
    with torch.device("meta"):
        assert verdict() is None
    assert torch.equal(torch.get_rng_state(), state)


def test_the_split_meets_both_sides_of_every_change_in_rounding_on_two_tiles_and_part_of_a_word():
    seen = []
    assert verdict(split=lambda master, *parts: seen.append(master) or portable.split(master, *parts)) is None
    smallest_normal, largest = torch.finfo(torch.bfloat16).tiny, torch.finfo(torch.bfloat16).max
    weights = torch.tensor([0, smallest_normal * (1 - 2**-7), 1, 1 + 2**-7, largest, torch.inf]).bfloat16()
    highs = [*weights.view(torch.int16).tolist(), 0x7FC0, 0x7FFF]
    lows = [(edge + side) % 2**16 for edge in (0, 2**15) for side in (-1, 0, 1)]
    expected = {sign | high << 16 | low for sign, high, low in product((0, 1 << 31), highs, lows)}
    assert {bits % 2**32 for bits in seen[0].view(torch.int32).tolist()} == expected
    assert divmod(len(seen[0]), TILE) == (2, 5)


@pytest.mark.parametrize("part", [0, 1, 2], ids=["weight", "low", "carries"])
def test_one_wrong_bit_at_the_end_of_any_part_fails_the_split(part):
    def split(master, *parts):
        portable.split(master, *parts)
        parts[part].view(torch.int16)[-1] ^= 1

    assert verdict(split=split) == "the split"


def test_a_merge_that_trusts_an_overwritten_weight_fails():
    def merge(weight, low, carries, master):
        portable.merge(weight, low, carries, master)
        master.view(torch.int16)[::2] = low

    assert verdict(merge=merge) == "the merge"


@pytest.mark.parametrize("setting", portable.AdamWStep._fields)
def test_a_step_that_misreads_any_setting_fails(setting):
    def adamw(*arguments):
        *tensors, step = arguments
        portable.adamw(*tensors, step._replace(**{setting: getattr(step, setting) * 1.01}))

    assert verdict(adamw=adamw) == "the AdamW step"


@pytest.mark.parametrize("grad_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("moment", [4, 5], ids=["exp_avg", "exp_avg_sq"])
@pytest.mark.parametrize(("error", "wrong"), [(0.8 * 2**-18, None), (1.2 * 2**-18, "the AdamW step")])
def test_a_step_may_round_in_its_own_way_and_err_no_further(grad_dtype, moment, error, wrong):
    def adamw(*arguments):
        portable.adamw(*arguments)
        arguments[moment][-1] *= 1 + error * (arguments[3].dtype == grad_dtype)

    assert verdict(adamw=adamw) == wrong


def test_the_steps_operands_all_differ_and_nothing_in_it_cancels():
    def adamw(weight, low, carries, grad, exp_avg, exp_avg_sq, step):
        assert max(step.beta1, step.beta2, step.decay) < 1 < step.number
        assert min(weight.min(), -grad.max(), -exp_avg.max(), exp_avg_sq.min(), 2 + step.decay) >= 1
        assert max(weight.max(), -grad.min(), -exp_avg.min(), exp_avg_sq.max()) <= 2
        assert len({tensor[0].abs().item() for tensor in (grad, exp_avg, exp_avg_sq)}) == 3
        portable.adamw(weight, low, carries, grad, exp_avg, exp_avg_sq, step)

    assert verdict(adamw=adamw) is None
