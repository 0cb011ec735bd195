"""Many tensors in one launch: the same values, few launches, and GradScaler's work with no wait of the host."""

from contextlib import nullcontext

import pytest
import torch

from conformance import emulator, tolerances
from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.contracts.master_weights.judge import Judge
from conformance.strategies import Fill

NAMES = ("master-weights", "MasterAdamW")
SETTINGS = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.1}
# Whole words of carries and parts of one; the largest is longer than a Triton kernel's chunk.
SIZES = (48, 1, 17, 0, 2**14 + 16, 100, 64, 1003)


def parameters(subject, sizes, dtype=torch.bfloat16):
    return [subject.place(Fill().make([size], dtype, salt=n)).requires_grad_() for n, size in enumerate(sizes)]


def give_gradients(subject, params, step, scale=1.0):
    """Every third parameter sits a step out, so step counts differ. Returns the gradients, on the host."""
    grads = [Fill(step).make(param.shape, torch.float32, salt=n) for n, param in enumerate(params)]
    grads = [None if (n + step) % 3 == 0 and step % 2 else grad for n, grad in enumerate(grads)]
    for param, grad in zip(params, grads, strict=True):
        param.main_grad = None if grad is None else subject.place(grad * scale)
    return grads


def masters(optimizer, params):
    return [optimizer.master(param).cpu() for param in params]


def measured(subject):
    return emulator.measure() if subject.emulated else nullcontext()


@contract(*NAMES, ours=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_scaler_unscales_and_skips_with_no_wait(subject, dtype):
    params = parameters(subject, SIZES, dtype)
    optimizer = subject.impl.MasterAdamW(params, **SETTINGS, fused=True)
    judges = [Judge(param.shape, SETTINGS) for param in params]
    for step, skips in enumerate((False, True, False, False)):
        before = masters(optimizer, params)
        grads = give_gradients(subject, params, step, torch.inf if skips else 64.0)
        optimizer.grad_scale, optimizer.found_inf = (subject.place(torch.tensor(float(x))) for x in (64, skips))
        with measured(subject) as cost:
            optimizer.step()
        if step and cost:
            assert not cost.waits + cost.ai_cpu
        for n, (judge, grad, after) in enumerate(zip(judges, grads, masters(optimizer, params), strict=True)):
            judge.judge(f"master {n} at step {step}", before[n], None if skips else grad, after)
            if grad is not None and not skips:
                assert_identical(f"unscaled gradient {n}", params[n].main_grad, grad)
    assert [int(entry["step"]) for entry in optimizer.state_dict()["state"].values()] == [j.steps for j in judges]


@contract(*NAMES, "compress", ours=True, portable=True)
def test_moments_that_are_compressed_together_change_no_value(subject):
    def trained(compress):
        params = parameters(subject, (48, 1, 0, 2048, 100, 1003))
        optimizer = subject.impl.MasterAdamW(params, **SETTINGS, compress_state=compress)
        for step in range(3):
            give_gradients(subject, params, step)
            optimizer.step()
        return optimizer.state_dict()["state"]

    plain, compressed = trained(False), trained(True)
    for index, entry in plain.items():
        for name, values in entry.items():
            assert_identical(f"{name} of parameter {index}", compressed[index][name], values)


@contract(*NAMES, ours=True, devices=["emulated"])
@pytest.mark.parametrize("compress", [False, True], ids=["plain", "compressed"])
def test_launches_hardly_grow_with_the_number_of_tensors(subject, compress):
    params = parameters(subject, [300] * 200)
    optimizer = subject.impl.MasterAdamW(params, compress_state=compress)
    give_gradients(subject, params, 0)
    for _ in range(4):
        with emulator.measure() as cost:
            optimizer.step()
    assert cost.launches <= tolerances.LAUNCHES_PER_SMALL_TENSOR * len(params), cost.operators
    assert not cost.waits + cost.ai_cpu


@contract(*NAMES, ours=True)
def test_parameters_may_be_slices_of_one_buffer(subject):
    start = Fill().make([256], torch.bfloat16)
    buffer, spans = subject.place(start.clone()), (slice(0, 32), slice(32, 96), slice(99, 163))
    params = [buffer[span].requires_grad_() for span in spans]
    optimizer = subject.impl.MasterAdamW(params, **SETTINGS)
    grads = give_gradients(subject, params, 0)
    optimizer.step()
    for span, grad, after in zip(spans, grads, masters(optimizer, params), strict=True):
        Judge(grad.shape, SETTINGS).judge(f"elements {span}", start[span].float(), grad, after)
        start[span] = after.bfloat16()
    assert_identical("the buffer", buffer, start)
