"""`--reset-attention-mask` in pretraining: every rank gives the model its batch's document numbers, and no mask."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.data import DatasetBuilder

Batch = dict[str, Tensor]


def number_documents(builder: DatasetBuilder) -> None:
    """Every rank reads the samples, and learns from their positions where a document starts.

    The tokens cannot tell: where the end token is also the pad token, the dataset replaces it with 0.
    """
    builder.is_built_on_rank = lambda: True
    builder.config = copy(builder.config)
    builder.config.create_attention_mask, builder.config.reset_position_ids = False, True


@dataclass(frozen=True)
class PackedStep:
    """The script's forward step, with the numbers in place of whatever it passes as the model's `attention_mask`."""

    forward_step: Function
    resets_positions: bool
    filler: int | None
    # If a sequence can hold one, blocks of this length take the documents' place.
    block: int

    def __call__(self, batches: Iterator[Batch], model: torch.nn.Module, *args: object, **kwargs: object) -> object:
        # A copy: the loop may replay the batch.
        batch = dict(next(batches))
        positions = batch["position_ids"]
        places = torch.arange(positions.shape[1]).repeat(len(positions), 1)
        documents = places // self.block if 0 < self.block <= places.shape[1] else (positions == 0).cumsum(1)
        if not self.resets_positions:
            batch["position_ids"] = places
        if self.filler is not None:
            for name in ("tokens", "labels"):
                is_filler = batch[name] == self.filler
                batch[name] = batch[name].masked_fill(is_filler, 0)
                batch["loss_mask"] = batch["loss_mask"].masked_fill(is_filler, 0)
        called = False

        def with_documents(
            _: object, given: tuple[object, ...], named: dict[str, object]
        ) -> tuple[tuple[object, ...], dict[str, object]]:
            nonlocal called
            called = True
            if len(given) > 2:
                return (*given[:2], documents, *given[3:]), named
            return given, {**named, "attention_mask": documents}

        with model.register_forward_pre_hook(with_documents, with_kwargs=True):
            result = self.forward_step(chain([batch], batches), model, *args, **kwargs)
        if not called:
            raise RuntimeError("--reset-attention-mask needs a forward step that calls the model: model(tokens, ...)")
        return result
