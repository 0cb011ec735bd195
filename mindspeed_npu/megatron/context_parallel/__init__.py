"""Context parallelism without TransformerEngine: the same losses and gradients as on whole sequences."""

import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from mindspeed_npu.context_parallel import share_of
from mindspeed_npu.megatron.context_parallel import core
from mindspeed_npu.megatron.patching import Patch, assign, wrap
from mindspeed_npu.megatron.versions import context_parallel as by_release

_CORE = "megatron.core.transformer.dot_product_attention:DotProductAttention"


def patches() -> list[Patch]:
    return [
        wrap(_CORE, "__init__", core.building, "stock refuses context parallelism without TransformerEngine"),
        wrap(_CORE, "forward", core.attending, "ring attention and Ulysses"),
        *(
            assign(
                f"megatron.core.models.common.embeddings.{name}",
                {"get_pos_emb_on_this_cp_rank": _share_of_angles},
                "stock picks a rank's rotary angles through pinned memory, which the CPU lacks",
            )
            for name in ("rotary_pos_embedding", "yarn_rotary_pos_embedding")
        ),
        *by_release.patches(),
    ]


def _share_of_angles(pos_emb: Tensor, seq_dim: int, cp_group: dist.ProcessGroup | None = None) -> Tensor:
    return share_of(pos_emb, cp_group or parallel_state.get_context_parallel_group(), seq_dim)
