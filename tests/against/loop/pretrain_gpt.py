"""With `megatron/training`, a small stand-in for a checkout of Megatron-LM. The test links megatron-core beside it."""

from functools import partial

from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.training import training


def model_provider(args, config):
    spec = get_gpt_decoder_block_spec(config, False, args.normalization)
    shared = {"share_embeddings_and_output_weights": True, "position_embedding_type": "rope"}
    return GPTModel(config, spec, args.vocab_size + 1, args.seq_length, **shared)


def loss(counted, token_losses):
    total = (token_losses.float() * counted).sum()
    return total, counted.sum().int(), {"lm loss": total.detach()}


def forward_step(batches, model):
    batch = next(batches)
    token_losses = model(batch["tokens"], batch["position_ids"], batch["attention_mask"], labels=batch["labels"])
    return token_losses, partial(loss, batch["loss_mask"])


if __name__ == "__main__":
    training.pretrain(model_provider, forward_step)
