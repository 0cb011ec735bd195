"""Megatron's data-parallel wrapper and optimizer around a bare list of parameters, of any sizes and kinds."""

from dataclasses import dataclass, field, replace

import pytest
import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import DistributedOptimizer, get_megatron_optimizer
from megatron.core.transformer import MegatronModule, TransformerConfig

from conformance.compare import Mismatch, assert_identical
from conformance.strategies import Fill
from conformance.training import Layout, enable, use_layout, versions

REUSE = {"reuse_fp32_param": True}
COMPRESS = {"compress_optimizer": True}
SWAP = {"swap_optimizer": True}
# An odd size, so that slices end inside parameters and inside padding.
NO_GLOO = {"disable_gloo_group": True, "hccl_slice_size": 1001}


@dataclass(frozen=True)
class Param:
    size: int
    # "dense", "expert", "fp32" or "frozen"
    kind: str = "dense"


@dataclass(frozen=True)
class Setup:
    # The parameters of each model chunk.
    chunks: tuple[tuple[Param, ...], ...]
    options: dict = field(default_factory=dict)
    distributed: bool = True
    optimizer: str = "adam"
    # None: one bucket a buffer, and no overlap. Otherwise reductions overlap, and with `overlap_gather` gathers too.
    bucket_size: int | None = None
    overlap_gather: bool = False
    fp32_gradients: bool = True
    context_parallel: int = 1
    seed: int = 0

    def stock(self):
        return replace(self, options={})


class _Holder(MegatronModule):
    """Each parameter has a module of its own, whose forward hook waits for its gather."""

    def __init__(self, config, param, salt, seed):
        super().__init__(config)
        values = Fill(seed).make([param.size], torch.float32 if param.kind == "fp32" else torch.bfloat16, salt=salt)
        self.weight = torch.nn.Parameter(values, requires_grad=param.kind != "frozen")
        self.weight.allreduce = param.kind != "expert"

    def forward(self, data):
        # The gradient depends on the weight, so a wrong weight on any replica spreads.
        return (self.weight * self.weight * data).sum()


class _Chunk(MegatronModule):
    def __init__(self, config, params, index, seed):
        super().__init__(config)
        holders = [_Holder(config, param, 100 * index + position, seed) for position, param in enumerate(params)]
        for position, holder in enumerate(holders):
            self.add_module(f"chunk{index}_{position}_", holder)

    def forward(self, data):
        return sum(holder(data(holder.weight)) for holder in self.children())


class Bench:
    """Building one, and every method, is collective over all ranks."""

    def __init__(self, subject, setup):
        self.setup, self.device = setup, subject.device
        gather_overlaps = setup.overlap_gather and setup.distributed and setup.bucket_size is not None
        enable(subject, **setup.options)
        try:
            use_layout(Layout(cp=setup.context_parallel))
            config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1, bf16=True)
            self.models = [
                _Chunk(config, params, i, setup.seed).to(self.device) for i, params in enumerate(setup.chunks)
            ]
            ddp_config = DistributedDataParallelConfig(
                use_distributed_optimizer=setup.distributed,
                grad_reduce_in_fp32=setup.fp32_gradients,
                overlap_grad_reduce=setup.bucket_size is not None,
                overlap_param_gather=gather_overlaps,
                bucket_size=setup.bucket_size,
            )
            self.chunks = [DistributedDataParallel(config, ddp_config, model) for model in self.models]
            optimizer_config = versions.optimizer_config(
                optimizer=setup.optimizer,
                lr=0.01,
                bf16=True,
                use_distributed_optimizer=setup.distributed,
                overlap_param_gather=gather_overlaps,
                # A loss scale turns on the overflow check, by which a step can be skipped.
                loss_scale=2.0,
            )
            self.optimizer = get_megatron_optimizer(optimizer_config, self.chunks)
        finally:
            enable(subject)
        self.members = [member for member in self.optimizer.chained_optimizers if not member.is_stub_optimizer]
        self.params = [param for model in self.models for param in model.parameters()]

    def loss(self, batch, scale=1.0):
        def data(weight):
            return Fill(batch, scale).make(weight.shape, weight.dtype, salt=dist.get_rank()).to(self.device)

        return sum(chunk(data) for chunk in self.chunks)

    def backward(self, batch, scale=1.0):
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        self.optimizer.scale_loss(self.loss(batch, scale)).backward()
        for chunk in self.chunks:
            chunk.finish_grad_sync()

    def train(self, *batches):
        for batch in batches:
            self.backward(batch)
            if not self.optimizer.step()[0]:
                raise Mismatch("a step with finite gradients was skipped")
        return self

    def overflow(self, batch):
        self.backward(batch, scale=torch.inf)
        if self.optimizer.step()[0]:
            raise Mismatch("a step with infinite gradients was taken")

    def finish_gather(self):
        for chunk in self.chunks:
            if chunk.ddp_config.overlap_param_gather:
                chunk.start_param_sync(force_sync=True)

    def snapshot(self):
        """Copies of all that this rank holds: weights as the model reads them, masters, moments and step counts."""
        tensors = {f"weight {index}": param for index, param in enumerate(self.params)}
        for number, member in enumerate(self.members):
            if isinstance(member, DistributedOptimizer):
                states = [member._get_main_param_and_optimizer_states(param) for param in member.model_param_gbuf_map]
                states += [{"step": member.state[main]["step"]} for main in member.get_parameters()]
            else:
                saved = member.state_dict()
                states = [{"param": master} for group in saved["fp32_from_fp16_params"] for master in group]
                states += [state for _, state in sorted(saved["optimizer"]["state"].items())]
            states += [{"lr": torch.tensor(group["lr"])} for group in member.param_groups]
            for index, state in enumerate(states):
                tensors |= {f"{name} {index} of optimizer {number}": value for name, value in state.items()}
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def assert_same_state(when, actual, expected):
    """Compares two results of `Bench.snapshot`."""
    if actual.keys() != expected.keys():
        raise Mismatch(f"{when}: only one side has {sorted(actual.keys() ^ expected.keys())}")
    for name, tensor in expected.items():
        assert_identical(f"{when}: {name}", actual[name], tensor)


def assert_refused(bench, cause, load, *arguments):
    before = bench.snapshot()
    with pytest.raises(ValueError, match=cause):
        load(*arguments)
    assert_same_state(f"after refusing {cause}", bench.snapshot(), before)
