"""`--reuse-fp32-param`, through Megatron's optimizers."""

import torch

from conformance.contracts.against.optimizers import model_and_optimizer, step
from conformance.probes.probe import probe

REUSE, DETERMINISTIC = "--reuse-fp32-param", "--npu-deterministic"
PLAIN, SHARDED = f"--bf16 {REUSE}", f"--bf16 {REUSE} --use-distributed-optimizer"


def many_steps(config):
    model, optimizer = model_and_optimizer(config)
    torch.manual_seed(0)
    return [step(model, optimizer, torch.randn(128) + 0.5) for _ in range(12)][-1]


@probe("master-weights", "Reuse changes the updates", PLAIN, SHARDED, f"{PLAIN} {DETERMINISTIC}", same_without=REUSE)
def test_steps(config):
    return {"weights": many_steps(config)}


@probe("master-weights", "Reuse changes sharded updates", SHARDED, ranks=2, same_without=REUSE, rests_on=[test_steps])
def test_steps_on_two_ranks(config):
    return {"weights": many_steps(config)}


AFTER_STEPS = {"rests_on": [test_steps], "ways_round": f"{REUSE} {DETERMINISTIC}"}


@probe("master-weights", "A master halfway between two weights is not rounded to even", PLAIN, SHARDED, **AFTER_STEPS)
def test_a_tie(config):
    weights = step(*model_and_optimizer(config), torch.tensor(-1.0))  # Adam's first step adds the rate
    return {"weights": (weights, torch.full((2, 128), 1 + 2**-8).bfloat16())}


@probe("master-weights", "A skipped step corrupts the weights", f"{PLAIN} --loss-scale 1", **AFTER_STEPS)
def test_a_skipped_step(config):
    model, optimizer = model_and_optimizer(config)
    before = step(model, optimizer, torch.linspace(-1, 1, 128))
    return {"weights": (step(model, optimizer, torch.tensor(torch.inf)), before)}


@probe("master-weights", "Loaded weights do not reach the masters", PLAIN, SHARDED, **AFTER_STEPS)
def test_weights_that_are_loaded_later(config):
    model, optimizer = model_and_optimizer(config)
    for group in optimizer.param_groups:
        group["lr"] = 1e-3  # under a constant gradient, each step subtracts this
    step(model, optimizer, torch.tensor(1.0))
    for parameter in model.parameters():
        parameter.data.zero_()
    optimizer.reload_model_params()
    return {"weights": (step(model, optimizer, torch.tensor(1.0)), torch.full((2, 128), -1e-3, dtype=torch.float64))}
