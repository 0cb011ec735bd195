"""Stands between Megatron's loop and the script's two functions that make and use batches."""

from collections.abc import Sequence
from functools import partial
from types import ModuleType

from megatron.core.datasets.gpt_dataset import GPTDataset

from mindspeed_npu.megatron import active
from mindspeed_npu.megatron.data import instructions, nodes, packed, sft
from mindspeed_npu.megatron.flags.data import HUGGINGFACE
from mindspeed_npu.megatron.patching import wrap
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.data import DatasetBuilder

_BUILDER = "megatron.core.datasets.blended_megatron_dataset_builder:BlendedMegatronDatasetBuilder"


class Feed:
    """The loop's dataset provider. What it builds decides the forward step.

    Older loops parse the command line only after they have been given both, so nothing is read before it is called.
    `loop` has `get_args` and `get_tokenizer`.
    """

    def __init__(self, provider: Function, forward_step: Function, loop: ModuleType) -> None:
        self._provider, self._loop = provider, loop
        self._scripts_step = self._step = forward_step

    @property
    def is_distributed(self) -> bool:
        """Whether the loop calls this on every rank."""
        return active.options().is_instruction_dataset or getattr(self._provider, "is_distributed", False)

    def __call__(self, sample_counts: Sequence[int | None], vp_stage: int | None = None) -> object:
        options, args = active.options(), self._loop.get_args()
        if options.is_instruction_dataset:
            self._step = partial(sft.forward_step, args.calculate_per_token_loss)
            return instructions.build_datasets(options, args, self._loop.get_tokenizer(), sample_counts)
        with wrap(_BUILDER, "build", self._building, "only while the script builds its datasets").change():
            return self._provider(sample_counts, **({} if vp_stage is None else {"vp_stage": vp_stage}))

    def forward_step(self, *args: object, **kwargs: object) -> object:
        return self._step(*args, **kwargs)

    def _building(self, build: Function) -> Function:
        def build_datasets(builder: DatasetBuilder) -> object:
            options, args, config = active.options(), self._loop.get_args(), builder.config
            if issubclass(builder.cls, GPTDataset) and config.reset_attention_mask:
                # MindSpeed-LLM's preprocessing pads documents with the first id past the vocabulary.
                filler = config.tokenizer.vocab_size if args.tokenizer_type == HUGGINGFACE else None
                self._step = packed.PackedStep(
                    self._scripts_step, config.reset_position_ids, filler, options.fix_sub_seq_length
                )
                packed.number_documents(builder)
                args.create_attention_mask_in_dataloader = False
            if options.no_shared_storage:
                nodes.build_indexes(builder, build)
            return build(builder)

        return build_datasets
