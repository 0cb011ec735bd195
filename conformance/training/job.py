"""One rank's part of a GPT, with its data-parallel wrapper and optimizer, built as a plain Megatron script would."""

import logging
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import DistributedOptimizer, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from conformance.compare import assert_identical
from conformance.run.subject import Subject
from conformance.training import batches, groups, versions
from conformance.training.description import Run
from conformance.training.models import build_model, transformer_config
from conformance.training.parameter_map import ParameterMap, Part
from mindspeed_npu import megatron as adaptor
from mindspeed_npu.megatron.optimizer import parameter_order
from mindspeed_npu.megatron.protocols.layers import GPT, TorchModule
from mindspeed_npu.megatron.protocols.optimizers import DistOptimizer

LEARNING_RATE = 1e-2
# Enough to change some of a router's choices, but not to make them all.
_BIAS_SCALE = 0.02


# Otherwise every `enable` prints a line.
logging.getLogger("mindspeed_npu").addHandler(logging.NullHandler())


def enable(subject: Subject, **options: object) -> None:
    """`mindspeed_npu.enable`, on the device under test."""
    adaptor.enable(device=subject.device.type, **options)


class Job:
    """Building one, and every method, is collective over all ranks. Several jobs can live side by side.

    Its first weights depend on the model and the seed alone, not on the layout or the options. `weights`,
    `gradients` and `optimizer_state` return the whole model as one vector (see `ParameterMap`), and check replicas.
    """

    def __init__(self, subject: Subject, run: Run) -> None:
        self.run, self.device = run, subject.device
        # The stride keeps one seed's batches apart from the next's.
        self._gate_seed = subject.settings.seed * 10_007 % 2**31
        enable(subject, **run.options)
        try:
            groups.use_layout(run.layout)
            self._parallel_globals = groups.parallel_globals()
            self._place()
            model_parallel_cuda_manual_seed(self._seed)
            self.config = transformer_config(run)
            self.models = [
                build_model(run, self.config, stage).to(self.device) for stage in range(run.layout.virtual_stages)
            ]
            weakref.finalize(self, _drop_graphs, self.models).atexit = False
            self._initialize()
            self.chunks = [self._wrap(model) for model in self.models]
            self.optimizer = self._build_optimizer()
        finally:
            # So every contract also shows that what is built keeps its options.
            enable(subject)
        self.config.finalize_model_grads_func = finalize_model_grads
        self.config.grad_scale_func = self.optimizer.scale_loss
        if self.chunks[0].ddp_config.overlap_grad_reduce:
            self.config.no_sync_func = (
                [chunk.no_sync for chunk in self.chunks] if len(self.chunks) > 1 else self.chunks[0].no_sync
            )

    def activate(self) -> None:
        """Makes this job's layout Megatron's current one. The methods below do so themselves."""
        groups.restore(self._parallel_globals)

    @property
    def _seed(self) -> int:
        """Of the first weights, the batches and dropout. It follows `run`, which a resumed job replaces."""
        return self.run.seed + self._gate_seed

    def forward_backward(self, batch: int, *, forward_only: bool = False) -> Tensor:
        """Runs the batch of that number, dropout masks included, and returns the losses of this rank's microbatches."""
        self.activate()
        model_parallel_cuda_manual_seed(self._seed + batch)
        versions.forget_auxiliary_losses()
        if not forward_only:
            for chunk in self.chunks:
                chunk.zero_grad_buffer()
            self.optimizer.zero_grad()
        tokens = self.tokens(batch)
        with torch.set_grad_enabled(not forward_only):
            losses = get_forward_backward_func()(
                forward_step_func=self._forward_step,
                data_iterator=[iter(tokens) for _ in self.chunks],
                model=self.chunks,
                num_microbatches=len(tokens),
                seq_length=self.run.model.sequence,
                micro_batch_size=self.run.microbatch_size,
                forward_only=forward_only,
            )
        return torch.tensor([loss.item() for loss in losses])

    def step(self) -> tuple[bool, float | None]:
        """The optimizer's step: whether it was taken, and the gradient norm."""
        self.activate()
        taken, norm, _ = self.optimizer.step()
        return taken, None if norm is None else float(norm)

    def train(self, batch: int) -> Tensor:
        losses = self.forward_backward(batch)
        self.step()
        return losses

    def tokens(self, batch: int) -> Tensor:
        """[microbatches, microbatch_size, sequence + 1]: whole rows, the same on ranks with the same `data_rank`."""
        return batches.draw(self.run, self._seed + batch, self._data_size)[self.data_rank].to(self.device)

    def share(self, whole: Tensor, dim: int) -> Tensor:
        """What this context-parallel rank holds of a tensor whose axis `dim` is a whole sequence."""
        if self.run.layout.cp == 1:
            return whole
        places = batches.held_by(self._cp_rank, self.run.layout.cp, whole.shape[dim])
        return whole.index_select(dim, places.to(whole.device))

    def forward(self, chunk: Callable[..., Tensor], rows: Tensor) -> Tensor:
        run = self.run
        tokens, positions = self.share(rows[:, :-1], 1), self.share(batches.positions(run, rows), 1)
        targets = {"labels": self.share(rows[:, 1:], 1).contiguous()}
        if self.config.mtp_num_layers:
            targets["loss_mask"] = self.share(batches.loss_mask(run, rows), 1)
        return chunk(tokens, positions, batches.attention_mask(run, rows), **targets)

    def finish_gather(self) -> None:
        """Under gather overlap, weights are current only after this, or after the next forward pass."""
        for chunk in self.chunks:
            if chunk.ddp_config.overlap_param_gather:
                chunk.start_param_sync(force_sync=True)

    def weights(self) -> Tensor:
        return self.parameter_map.whole("weights", self.weight_parts())

    def gradients(self) -> Tensor:
        """After `forward_backward`: the reduced gradients. Frozen parameters have zeros."""
        return self.parameter_map.whole("gradients", self.gradient_parts())

    def optimizer_state(self, name: str = "param") -> Tensor:
        """The fp32 masters, or the "exp_avg", "exp_avg_sq" or "momentum_buffer" that a checkpoint would hold."""
        return self.parameter_map.whole("masters" if name == "param" else name, self.state_parts(name))

    def buffers(self) -> dict[str, Tensor]:
        """What training changes besides parameters, in the whole model: the routers' expert biases."""
        if not self.config.moe_router_enable_expert_bias:
            return {}
        own = {name: router.expert_bias.float().cpu().clone() for name, router in self._biased_routers().items()}
        everyones = groups.from_every_rank(own)
        whole = {name: values for buffers in everyones for name, values in buffers.items()}
        for buffers in everyones:
            for name, values in buffers.items():
                assert_identical(f"replicas of {name}", values, whole[name])
        return whole

    def fill_buffers(self, whole: Mapping[str, Tensor]) -> None:
        # Not in place: until its first forward pass a router's bias has the model's dtype.
        for name, router in self._biased_routers().items():
            router.expert_bias.data = whole[name].to(self.device, copy=True)

    def weight_parts(self) -> dict[Any, Part]:
        return {param: Part(param.data) for model in self.models for param in model.parameters()}

    def gradient_parts(self) -> dict[Tensor, Part]:
        """Views of `main_grad`. The distributed optimizer reduces only the shard that a rank owns."""
        if not self.run.distributed:
            return {param: Part(param.main_grad) for param in self.weight_parts() if param.requires_grad}
        return {param: Part(param.main_grad.view(-1)[own], own.start) for _, param, own in self._own_shards()}

    def state_parts(self, name: str) -> dict[Tensor, Part]:
        """In a stock job these are the optimizer's own tensors. A frozen weight is its own master."""
        frozen = {param: part for param, part in self.weight_parts().items() if not param.requires_grad}
        parts = frozen if name == "param" else {}
        for optimizer, param, own in self._own_shards():
            parts[param] = Part(optimizer._get_main_param_and_optimizer_states(param)[name], own.start)
        for optimizer in self._optimizers():
            if not isinstance(optimizer, DistributedOptimizer):
                parts |= {param: Part(state[name]) for param, state in saved_states(optimizer)}
        return parts

    def _place(self) -> None:
        layout, group = self.run.layout, parallel_state.get_data_parallel_group()
        self._data_size, self.data_rank = group.size() // layout.replicas, group.rank() // layout.replicas
        self._cp_rank = parallel_state.get_context_parallel_rank()

    def _forward_step(
        self, microbatches: Iterator[Tensor], chunk: Callable[..., Tensor]
    ) -> tuple[Tensor, Callable[[Tensor], object]]:
        rows = next(microbatches)
        return self.forward(chunk, rows), partial(batches.loss, self.share(batches.loss_mask(self.run, rows), 1))

    def _biased_routers(self) -> dict[str, Any]:
        return {
            f"{name.partition('.')[0]}.layers.{module.layer_number - 1}.mlp.router.expert_bias": module
            for model in self.models
            for name, module in model.named_modules()
            if isinstance(module, TopKRouter) and module.expert_bias is not None
        }

    def _optimizers(self) -> list[Any]:
        return [optimizer for optimizer in self.optimizer.chained_optimizers if not optimizer.is_stub_optimizer]

    def _own_shards(self) -> Iterator[tuple[DistOptimizer, Any, slice]]:
        for optimizer in self._optimizers():
            for param in getattr(optimizer, "model_param_gbuf_map", ()):
                own = optimizer._get_model_param_range_map(param)["param"]
                yield optimizer, param, slice(own.start, own.end)

    def _initialize(self) -> None:
        """Zero biases and unit scales would hide faults, so everything is random. It is exact in bf16."""
        self.parameter_map = ParameterMap(self.models)
        whole = torch.randn(self.parameter_map.size, generator=torch.Generator().manual_seed(self._seed))
        whole *= 0.5 * self.run.model.hidden**-0.5
        for key, values in self.parameter_map.by_key(whole).items():
            if key.endswith(("norm.weight", "norm_weight")) and not self.config.layernorm_zero_centered_gamma:
                values += 1
        self.parameter_map.fill(self.weight_parts(), whole.bfloat16().float())
        for router in self._biased_routers().values():
            generator = torch.Generator().manual_seed(self._seed + router.layer_number)
            router.expert_bias.copy_(
                (_BIAS_SCALE * torch.randn(router.expert_bias.shape, generator=generator)).bfloat16()
            )
        for param, key in self.parameter_map.key_of.items():
            param.requires_grad_(not any(name in key for name in self.run.model.frozen))

    def _wrap(self, model: GPT) -> Any:
        run = self.run
        keywords = {
            "use_distributed_optimizer": run.distributed,
            "grad_reduce_in_fp32": True,
            "overlap_grad_reduce": run.overlap,
            "overlap_param_gather": run.overlap and run.distributed,
            "bucket_size": run.bucket_size,
        }
        module = model if run.model.dtype == torch.float32 else Float16Module(self.config, model)
        return DistributedDataParallel(
            self.config, DistributedDataParallelConfig(**{**keywords, **run.ddp_config}), module
        )

    def _build_optimizer(self) -> Any:
        keywords = {
            "optimizer": self.run.optimizer,
            "lr": LEARNING_RATE,
            "bf16": self.config.bf16,
            "fp16": self.config.fp16,
            "params_dtype": self.config.params_dtype,
            "use_distributed_optimizer": self.run.distributed,
            "overlap_param_gather": self.chunks[0].ddp_config.overlap_param_gather,
            # Low enough to clip on every step.
            "clip_grad": 0.1,
        }
        return get_megatron_optimizer(
            versions.optimizer_config(**{**keywords, **self.run.optimizer_config}), self.chunks
        )


def _drop_graphs(models: Sequence[TorchModule]) -> None:
    """A token dispatcher keeps its last graph, whose hooks hold the model in a cycle that no collector can see."""
    for module in (module for model in models for module in model.modules()):
        kept = vars(module.token_dispatcher) if hasattr(module, "token_dispatcher") else {}
        kept.update({name: value.detach() for name, value in kept.items() if isinstance(value, Tensor)})


def saved_states(optimizer: Any) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """Each model parameter of a non-distributed optimizer, with what `state_dict()` holds for it."""
    saved = optimizer.state_dict()
    inner = parameter_order.opened(saved.get("optimizer", saved))
    masters = saved.get("fp32_from_fp16_params") or [group["params"] for group in optimizer.param_groups]
    params = getattr(optimizer, "float16_groups", masters)
    for group, group_params, group_masters in zip(inner["param_groups"], params, masters, strict=True):
        for index, param, master in zip(group["params"], group_params, group_masters, strict=True):
            yield param, {"param": master, **inner["state"].get(index, {})}
