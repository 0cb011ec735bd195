import torch

from mindspeed_npu.backends.codec import triton as backend
from mindspeed_npu.backends.codec.tiles import TILE, Tiles
from tests.device_kernels.cases import Case, meta

COUNT = 2**26


def unpack(dtype, extra_dtype=None):
    raw, codes, anchors = (meta(size, dtype=torch.uint8) for size in (COUNT, COUNT // 4, COUNT // TILE * 2))
    extra = extra_dtype and meta(COUNT, dtype=extra_dtype)
    starts = meta(2, COUNT // TILE, dtype=torch.int32)
    backend.unpack(Tiles(raw, extra, codes, anchors, starts, raw, raw), meta(COUNT, dtype=dtype))


CASES = {
    "pack and trim bf16": Case(lambda: backend.pack(meta(COUNT, dtype=torch.bfloat16)).trim(COUNT // 4, 100)),
    "pack fp16": Case(lambda: backend.pack(meta(5001, dtype=torch.float16))),
    "pack fp32": Case(lambda: backend.pack(meta(COUNT))),
    "unpack bf16": Case(lambda: unpack(torch.bfloat16)),
    "unpack fp16": Case(lambda: unpack(torch.float16, torch.uint8)),
    "unpack fp32": Case(lambda: unpack(torch.float32, torch.int16)),
}
