"""On the CPU a bag of embeddings sums the rows where they lie, in fp32 or wider, without the portable kernel's copy."""

from torch import Tensor
from torch.nn.functional import embedding_bag

from mindspeed_npu.backends.permutation.layout import Permutation


def combine(rows: Tensor, permutation: Permutation) -> Tensor:
    places, rows = permutation.places, rows.detach().resolve_neg().contiguous()
    if permutation.routed is None:
        return embedding_bag(places, rows, mode="sum")
    is_routed = places < permutation.routed
    sizes = is_routed.sum(1)
    return embedding_bag(places[is_routed], rows, (sizes.cumsum(0) - sizes).int(), mode="sum")
