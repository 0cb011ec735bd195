"""Pretrains a GPT with Megatron's own loop, from megatron-core 0.19.2. `pretrain_gpt.sh` launches it.

The first import is the only line that knows of mindspeed_npu. The rest is written as for CUDA.
"""

import mindspeed_npu.megatron_adaptor  # noqa: F401

# isort: split
from functools import partial

import torch
from megatron.core import parallel_state
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron.core.enums import ModelType
from megatron.training import get_args, get_tokenizer, pretrain
from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.utils import get_blend_and_blend_per_split


def build_datasets(sample_counts, vp_stage=None):
    """Every rank reads its own samples, so no batch has to be broadcast."""
    args = get_args()
    blend, blend_per_split = get_blend_and_blend_per_split(args)
    config = GPTDatasetConfig(
        blend=blend,
        blend_per_split=blend_per_split,
        split=args.split,
        path_to_cache=args.data_cache_path,
        tokenizer=get_tokenizer(),
        sequence_length=args.seq_length,
        random_seed=args.seed,
        create_attention_mask=args.create_attention_mask_in_dataloader,
        reset_attention_mask=args.reset_attention_mask,
        reset_position_ids=args.reset_position_ids,
        eod_mask_loss=args.eod_mask_loss,
    )
    kind = MockGPTDataset if args.mock_data else GPTDataset
    return BlendedMegatronDatasetBuilder(kind, sample_counts, lambda: True, config).build()


build_datasets.is_distributed = True


def forward_step(batches, model):
    batch = {name: values.cuda(non_blocking=True) for name, values in next(batches).items()}
    token_losses = model(batch["tokens"], batch["position_ids"], batch.get("attention_mask"), labels=batch["labels"])
    return token_losses, partial(summed_loss, batch["loss_mask"])


def summed_loss(counted, token_losses):
    """The loop divides by the count of tokens."""
    total, count = (token_losses.float() * counted).sum(), counted.sum()
    return total, count.int(), {"lm loss": torch.stack([total.detach(), count])}


def main():
    args = parse_and_validate_args()
    config = pretrain_cfg_container_from_args(args, gpt_config_from_args(args))
    pretrain(config, build_datasets, ModelType.encoder_or_decoder, forward_step)
    parallel_state.destroy_model_parallel()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
