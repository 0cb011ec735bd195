"""How each release says which chunk of the pipeline it means. 0.12 reads that from global state."""

from megatron.core import parallel_state
from megatron.core.transformer import transformer_layer

from mindspeed_npu.megatron.protocols.layers import Block
from mindspeed_npu.megatron.versions import is_0_12


def rank_and_chunk(vp_stage: int | None = None, pp_rank: int | None = None) -> tuple[int, int]:
    """From what `get_num_layers_to_build` and `get_transformer_layer_offset` take after the config."""
    if is_0_12():
        vp_stage = parallel_state.get_virtual_pipeline_model_parallel_rank()
    return parallel_state.get_pipeline_model_parallel_rank() if pp_rank is None else pp_rank, vp_stage or 0


def chunk_of(block: Block) -> tuple[int | None, ...]:
    """Those arguments, for a `TransformerBlock` that is being built."""
    if is_0_12():
        return ()
    group = getattr(block.pg_collection, "pp", None)
    return block.vp_stage, 0 if group is None else group.rank()


def layers_before(block: Block) -> int:
    return int(transformer_layer.get_transformer_layer_offset(block.config, *chunk_of(block)))
