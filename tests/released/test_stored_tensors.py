"""The tensors and checkpoints that f0c7486 wrote come back bit for bit, and train on as they did there."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from conformance.compare import assert_identical
from conformance.contracts.master_weights import checkpoints
from conformance.training import Job
from mindspeed_npu.megatron.versions import installed
from tests.released import write
from tests.released.keys import FOLDER

each_package = pytest.mark.parametrize("package", write.PACKAGES.values(), ids=write.PACKAGES)


@each_package
@pytest.mark.parametrize("writer", write.PACKAGES)
@pytest.mark.parametrize("name", ["bf16", "fp16", "fp32", "widened", "scalar", "empty"])
def test_the_codecs_bytes_are_read(package, writer, name):
    tensors = load_file(FOLDER / "codec.safetensors")
    compressed = package.Compressed.from_bytes(tensors[f"{name} by {writer}"].numpy().tobytes())
    assert_identical(name, package.decompress(compressed), tensors[name])


def adamw_state(name):
    return torch.load(FOLDER / f"master-adamw-{name}.pt", weights_only=True)


def assert_same_adamw_state(actual, expected):
    """A group has since gained AdamW's other options, and a step count has become a tensor."""
    assert actual["version"] == expected["version"]
    assert [{**group, **old} for group, old in zip(actual["param_groups"], expected["param_groups"], strict=True)] == (
        actual["param_groups"]
    )
    state = {index: {**entry, "step": int(entry["step"])} for index, entry in actual["state"].items()}
    torch.testing.assert_close(state, expected["state"], rtol=0, atol=0)


@each_package
@pytest.mark.parametrize("compress_state", [False, True])
@pytest.mark.parametrize("name", ["plain", "compressed", "ref"])
def test_master_adamw_resumes(package, compress_state, name):
    optimizer, params = write.master_adamw(package, compress_state)
    optimizer.load_state_dict(adamw_state(name))
    assert_same_adamw_state(optimizer.state_dict(), saved := adamw_state(name))
    for index, state in saved["state"].items():
        assert_identical("weight", params[index], state["master"].bfloat16())
    # The reference rounds as torch does on the CPU at hand.
    if package is write.PACKAGES["npu"] and name != "ref":
        assert_same_adamw_state(write.step_master_adamw(optimizer, params, write.STEPS), adamw_state("next-step"))


def histories(state_dict):
    return {key: value for key, value in state_dict.items() if isinstance(value, dict) and "mindspeed_npu.fp8" in value}


def resume(subject, release, name):
    run, form = write.CHECKPOINTS[name]
    job, expected = Job(subject, run), load_file(FOLDER / "megatron-state.safetensors")
    # Before the model, so that only the mark can vouch for the order of the parameters.
    checkpoints.load(job, release / name, form, model_first=False)
    for key, values in write.state_of(job).items():
        assert_identical(key, values, expected[key])
    saved = histories(checkpoints.read(job, release / "gathered")["model0"])
    assert saved
    assert histories(job.models[0].state_dict()) == saved
    # Other devices have other fused kernels.
    if subject.device.type == "cpu":
        write.step_job(job, write.STEPS)
        for key, values in write.state_of(job).items():
            assert_identical(f"{key} a step later", values, expected[f"next {key}"])


def load_in_another_order(subject, release):
    job = Job(subject, replace(write.RUN, options={"moe_grouped_gemm": True}))
    with pytest.raises(ValueError, match="in the parameter order of fused_norm_linear"):
        job.optimizer.load_parameter_state(checkpoints.own_file(release / "gathered", "gathered"))


@pytest.fixture
def release():
    return FOLDER / f"megatron-{installed()}"


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", write.CHECKPOINTS)
def test_a_megatron_checkpoint_resumes(ranks, release, name):
    if installed() != "0.16.1" and not (release / name).exists():
        pytest.skip(f"none was stored with megatron-core {installed()}")
    ranks.run(resume, release, name)


@pytest.mark.ranks(2)
def test_the_mark_still_refuses_another_parameter_order(ranks, release):
    ranks.run(load_in_another_order, release)
