"""Writes the tensors and checkpoints of a release's folder, with that release on PYTHONPATH. See README.md.

The tests build their jobs from here too, so that they load into what was saved.
"""

import sys
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

import mindspeed_npu
import mindspeed_ref
from conformance.contracts.master_weights import checkpoints
from conformance.run.settings import Settings
from conformance.run.subject import Subject
from conformance.training import Job, Layout, Model, Run
from mindspeed_npu.megatron.versions import installed

PACKAGES = {"npu": mindspeed_npu, "ref": mindspeed_ref}
STEPS = 2
# Both flags of the parameter-order mark, and FP8's histories. The fused update gives the same bits on every CPU, and
# the gradient norm need not, so nothing is clipped.
RUN = Run(
    Layout(ep=2),
    Model(layers=1, hidden=8, heads=2, ffn=4, experts=2, vocabulary=8, sequence=4),
    {
        "fused_norm_linear": True,
        "moe_grouped_gemm": True,
        "fused_adamw": True,
        "compress_optimizer": True,
        "fp8_format": "hybrid",
        "fp8_amax_history_len": 2,
    },
    microbatches=1,
    optimizer_config={"clip_grad": 0.0},
)
CHECKPOINTS = {
    "gathered": (RUN, checkpoints.FILES),
    "replicated": (replace(RUN, distributed=False), checkpoints.FILES),
    "by-bucket": (RUN, "dp_reshardable"),
    "by-name": (RUN, "fully_reshardable"),
}


def pattern(count, salt):
    """Exact in bf16, and independent of any generator."""
    return ((torch.arange(count) * 37 + salt * 11) % 61 - 30) / 64


def write_codec(folder):
    """Raw, constant and coded segments in every dtype, and the odd shapes."""
    values = torch.randn(3, 200, generator=torch.Generator().manual_seed(0))
    values[0, :4] = torch.tensor([torch.nan, torch.inf, -0.0, 1e-40])
    tensors = {"bf16": values.bfloat16(), "fp16": values.half(), "fp32": values, "widened": values.bfloat16().float()}
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.empty(2, 0, dtype=torch.bfloat16)}
    for name, tensor in dict(tensors).items():
        for writer, package in PACKAGES.items():
            data = bytearray(package.compress(tensor).to_bytes())
            tensors[f"{name} by {writer}"] = torch.frombuffer(data, dtype=torch.uint8)
    save_file(tensors, folder / "codec.safetensors")


def master_adamw(package, compress_state, **settings):
    """Two groups, and a frozen parameter."""
    params = [pattern(count, count).bfloat16().requires_grad_(count != 3) for count in (35, 3, 9)]
    groups = [{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.0}]
    return package.MasterAdamW(groups, compress_state=compress_state, **settings), params


def step_master_adamw(optimizer, params, step):
    for param in (param for param in params if param.requires_grad):
        param.main_grad = pattern(len(param), step)
    optimizer.step()
    return optimizer.state_dict()


def write_master_adamw(folder):
    for name, writer, compressed in (("plain", "npu", False), ("compressed", "npu", True), ("ref", "ref", False)):
        optimizer, params = master_adamw(PACKAGES[writer], compressed, lr=0.03, betas=(0.8, 0.95), eps=1e-6)
        states = [step_master_adamw(optimizer, params, step) for step in range(STEPS + 1)]
        torch.save(states[-2], folder / f"master-adamw-{name}.pt")
        if name == "plain":
            torch.save(states[-1], folder / "master-adamw-next-step.pt")


def step_job(job, step):
    job.parameter_map.fill(job.gradient_parts(), pattern(job.parameter_map.size, step))
    job.step()


def state_of(job):
    """The whole model's weights, masters and moments, each in the order of its checkpoint's keys."""
    return {"weight": job.weights(), **{name: job.optimizer_state(name) for name in ("param", "exp_avg", "exp_avg_sq")}}


def write_checkpoints(folder, names):
    for name in names:
        run, form = CHECKPOINTS[name]
        job = Job(Subject(Settings()), run)
        job.parameter_map.fill(job.weight_parts(), pattern(job.parameter_map.size, -1))
        job.optimizer.reload_model_params()
        for step in range(STEPS):
            job.forward_backward(step)
            step_job(job, step)
        (release := folder / f"megatron-{installed()}").mkdir(exist_ok=True)
        checkpoints.save(job, release / name, form)
        state = state_of(job)
        step_job(job, STEPS)
        state |= {f"next {key}": values for key, values in state_of(job).items()}
        # With given weights and gradients, it is the same for every form and release.
        if dist.get_rank() == 0:
            save_file(state, folder / "megatron-state.safetensors")


if __name__ == "__main__":
    print(f"Writing with {mindspeed_npu.__file__}")
    dist.init_process_group("gloo")
    if dist.get_rank() == 0 and not Path("codec.safetensors").exists():
        write_codec(Path())
        write_master_adamw(Path())
    write_checkpoints(Path(), sys.argv[1:])
    dist.destroy_process_group()
