"""A data-parallel training loop, with the three functions that `job --against` wraps."""

from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDatasetConfig, MockGPTDataset
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer.module import Float16Module
from megatron.training import arguments
from torch.utils.data import default_collate


def setup_model_and_optimizer(model_provider, args, config):
    wrapping = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    model = DistributedDataParallel(config, wrapping, Float16Module(config, model_provider(args, config)))
    names = ("lr", "weight_decay", "loss_scale", "bf16")
    settings = OptimizerConfig(**{name: getattr(args, name) for name in names}, params_dtype=torch.bfloat16)
    optimizer, args.iteration = get_megatron_optimizer(settings, [model]), 0
    if args.load:
        saved = torch.load(Path(args.load, f"{dist.get_rank()}.pt"), weights_only=True)
        model.module.load_state_dict(saved["model"])
        if args.finetune:
            optimizer.reload_model_params()
        else:
            optimizer.load_state_dict(saved["optimizer"])
            args.iteration = saved["iteration"]
    return [model], optimizer, None


def save_checkpoint(args, model, optimizer):
    Path(args.save).mkdir(exist_ok=True)
    state = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict(), "iteration": args.iteration}
    torch.save(state, Path(args.save, f"{dist.get_rank()}.pt"))


@torch.no_grad()
def evaluate(args, forward_step, model, samples):
    model.eval()
    _run(args, forward_step, model, samples, 0)
    model.train()


def pretrain(model_provider, forward_step):
    args = arguments.parse_args()
    parallel_state.initialize_model_parallel()
    model_parallel_cuda_manual_seed(0)
    config = arguments.config_of(args)
    (model,), optimizer, _ = setup_model_and_optimizer(model_provider, args, config)
    config.finalize_model_grads_func, config.grad_scale_func = finalize_model_grads, optimizer.scale_loss
    masks = dict.fromkeys(("reset_position_ids", "reset_attention_mask", "eod_mask_loss"), False)
    data = GPTDatasetConfig(0, args.seq_length, tokenizer=SimpleNamespace(vocab_size=args.vocab_size + 1), **masks)
    samples, held_out, _ = BlendedMegatronDatasetBuilder(MockGPTDataset, [None] * 3, lambda: True, data).build()
    while args.iteration < args.train_iters:
        model.zero_grad_buffer()
        optimizer.zero_grad()
        _run(args, forward_step, model, samples, args.iteration)
        optimizer.step()
        args.iteration += 1
        if args.eval_iters and args.iteration % args.eval_interval == 0:
            evaluate(args, forward_step, model, held_out)
        if args.save and args.iteration % args.save_interval == 0:
            save_checkpoint(args, model, optimizer)


def _run(args, forward_step, model, samples, batch):
    numbers = torch.arange(args.global_batch_size) + batch * args.global_batch_size
    own = numbers.view(-1, dist.get_world_size(), args.micro_batch_size)[:, dist.get_rank()]
    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter([default_collate([samples[index] for index in rows]) for rows in own.tolist()]),
        model=[model],
        num_microbatches=len(own),
        seq_length=args.seq_length,
        micro_batch_size=args.micro_batch_size,
        forward_only=not model.training,
    )
