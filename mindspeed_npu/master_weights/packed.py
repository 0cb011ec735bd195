"""Updates compressed moments in the update's own pass, where Triton does both."""

from dataclasses import replace

from mindspeed_npu.backends.codec.tiled import Tiled
from mindspeed_npu.backends.masters import Run, Update
from mindspeed_npu.master_weights.batches import Batch
from mindspeed_npu.master_weights.moments import piece_holding
from mindspeed_npu.observers import is_observed


def updated_packed(batch: Batch, work: Update) -> bool:
    """False, with nothing changed, unless the batch is all that its pieces hold and Triton can read them."""
    kinds = zip(*(member.moments for member in batch.members), strict=True)
    pieces = [piece for kind in kinds if (piece := piece_holding(kind, batch.span))]
    payloads = [piece.compressed._payload for piece in pieces]
    # A skipped step would still have to write its moments, and observers read them.
    if work.factors is not None or is_observed():
        return False
    moments = [tiles for each in payloads if isinstance(each, Tiled) and (tiles := each.wide_tiles())]
    if len(moments) != len(batch.members[0].moments):
        return False
    from mindspeed_npu.backends.masters import triton_packed  # Imports Triton.

    runs = [Run._make((*member.master, *3 * [member.grad])) for member in batch.members]
    if triton_packed.objection(runs[0].weight.device):
        return False
    for piece, draft in zip(pieces, triton_packed.drafts_after(work._replace(runs=runs), moments), strict=True):
        payload = triton_packed.payload_of(draft, piece.compressed.shape.numel())
        piece.compressed = replace(piece.compressed, _payload=payload)
    return True
