"""AdamW on moments that stay in the codec's tiles: each tile is decoded, updated and coded again in one pass.

The new tiles have room for any data, as every draft has, so nothing can be lost and the host waits for nothing.
For CUDA only: on Ascend it would need over three times the on-chip buffer, so there the three kernels run in turn.
"""

# Triton evaluates a kernel's annotations, and gives them a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from mindspeed_npu.backends.codec import triton as codec
from mindspeed_npu.backends.codec.tiled import Tiled
from mindspeed_npu.backends.codec.tiles import Draft, Tiles
from mindspeed_npu.backends.codec.triton_kernels import TILE, pack_tile, unpack_tile
from mindspeed_npu.backends.masters import portable, trial
from mindspeed_npu.backends.masters import triton as plain
from mindspeed_npu.backends.masters.many import Update
from mindspeed_npu.backends.masters.triton_kernels import step_tile
from mindspeed_npu.backends.masters.triton_table import is_aligned, settings_of, table_of
from mindspeed_npu.backends.triton_runtime import launch, tried


@triton.jit(do_not_specialize=["tiles"])
def adamw_packed(
    table, weight, low, carries, grad, bit_values,
    raw1, extra1, codes1, anchors1, starts1, nibbles1, far1,
    raw2, extra2, codes2, anchors2, starts2, nibbles2, far2,
    raw3, extra3, codes3, anchors3, starts3, nibbles3, far3, figures3,
    raw4, extra4, codes4, anchors4, starts4, nibbles4, far4, figures4,
    tiles, beta1, gain1, beta2, gain2, eps, decay, size, root_scale, scale,
    UNIT: tl.constexpr,
):  # fmt: skip
    """The moments are read from buffers 1 and 2, and written to 3 and 4. The table's chunks are their tiles."""
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        row = table + tl.load(table + tile)
        start = (tile - tl.load(row + 7)) * TILE
        left = tl.minimum(tl.load(row + 6) * UNIT - start, TILE).to(tl.int32)
        first = unpack_tile(tile, raw1, extra1, codes1, anchors1, starts1, nibbles1, far1, tiles, 1, 7, 1, False)
        second = unpack_tile(tile, raw2, extra2, codes2, anchors2, starts2, nibbles2, far2, tiles, 1, 7, 1, False)
        m, v = step_tile(
            first.to(tl.float32, bitcast=True), second.to(tl.float32, bitcast=True),
            weight + tl.load(row) * UNIT, low + tl.load(row + 1) * UNIT, carries + tl.load(row + 2),
            grad + tl.load(row + 3) * UNIT, bit_values, start, left,
            beta1, gain1, beta2, gain2, eps, decay, size, root_scale, scale, TILE,
        )  # fmt: skip
        first, second = m.to(tl.int32, bitcast=True), v.to(tl.int32, bitcast=True)
        pack_tile(first, tile, raw3, extra3, codes3, anchors3, starts3, nibbles3, far3, figures3, tiles, 1, 7, False)
        pack_tile(second, tile, raw4, extra4, codes4, anchors4, starts4, nibbles4, far4, figures4, tiles, 1, 7, False)


def drafts_after(update: Update, moments: Sequence[Tiles]) -> list[Draft]:
    """Each run begins at a tile, right after the one before. The runs' own moments are not looked at."""
    entries, bases, tiles, unit = table_of(update.runs, TILE.value, all(map(is_aligned, update.runs)))
    rooms = [codec.room_for(_shaped(tiles * TILE.value, update.device)) for _ in moments]
    old = (buffer for each in moments for buffer in codec.buffers(each))
    new = (buffer for room, figures in rooms for buffer in (*codec.buffers(room), figures))
    arguments = entries, *bases[:4], portable.bit_values(update.device), *old, *new, tiles, *settings_of(update)
    launch(adamw_packed, tiles, *arguments, UNIT=unit, num_warps=plain.WARPS)
    return [codec.draft_of(*room) for room in rooms]


def payload_of(draft: Draft, count: int) -> Tiled:
    return Tiled(_shaped(count, draft.figures.device), lambda _: draft, codec.unpack, count)


def _shaped(count: int, device: torch.device) -> torch.Tensor:
    """Stands for values that never lie in memory."""
    return torch.empty((), dtype=torch.float32, device=device).expand(count)


def _first_disagreement(device: torch.device) -> str | None:
    """Compression must change no bit, so the oracle is this device's plain update."""
    runs, expected = ([trial.run_of(count, device) for count in (TILE.value, 1000)] for _ in range(2))
    moments = [codec.pack(torch.cat([run[index] for run in runs])).tiles for index in (4, 5)]
    drafts = drafts_after(Update(runs, trial.STEP, 0.3), moments)
    plain.adamw_many(Update(expected, trial.STEP, 0.3))
    actual = [torch.cat([run[index] for run in runs]) for index in range(6)]
    for draft, out in zip(drafts, actual[4:], strict=True):
        codec.unpack(draft.tiles, out)
    is_same = all(map(trial.same_bits, actual, (torch.cat(parts).cpu() for parts in zip(*expected, strict=True))))
    return None if is_same else "the step on compressed moments"


_device_objection = tried("compressed AdamW", _first_disagreement)


def objection(device: torch.device) -> str | None:
    return "the on-chip buffer is too small" if codec.on_chip(device) else _device_objection(device)
