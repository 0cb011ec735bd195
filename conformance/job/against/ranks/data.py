"""Gives the training program our samples. Its own code still makes their masks and positions, and deals them out."""

import copy
from types import SimpleNamespace
from typing import Any

import numpy
from megatron.core.datasets import utils
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset

from conformance.job.against import tokens
from conformance.job.against.launches import FIRST, Task, global_batch_size


def supply(task: Task) -> None:
    def build(builder: Any) -> list[object]:
        config = copy.copy(builder.config)
        config.tokenizer = SimpleNamespace(
            eod=tokens.END_OF_DOCUMENT, pad=-1, vocab_size=task.job.vocabulary, unique_identifiers={}
        )
        return [_Samples(task, task.seed + split, config) for split in range(len(utils.Split))]

    BlendedMegatronDatasetBuilder.build = build
    # It would run `make` in the user's checkout.
    utils.compile_helpers = lambda: None


class _Samples(GPTDataset):  # type: ignore[misc]
    def __init__(self, task: Task, seed: int, config: Any) -> None:
        self._job, self._seed = task.job, seed
        super().__init__(None, None, numpy.arange(len(self)), len(self), utils.Split.train, config)

    def __len__(self) -> int:
        return FIRST.last_step * global_batch_size(self._job)

    def _build_document_sample_shuffle_indices(self) -> tuple[None, None, None]:
        return None, None, None

    def _query_document_sample_shuffle_indices(self, index: int) -> tuple[object, None]:
        return tokens.sample(self._job, self._seed, int(index)).numpy(), None
