import torch

from mindspeed_npu.backends.codec.triton import room_for
from mindspeed_npu.backends.masters import AdamWStep, Run, Update, triton_packed
from mindspeed_npu.backends.masters import triton as backend
from tests.device_kernels.cases import Case, meta

STEP = AdamWStep(1, 1e-3, 0.9, 0.999, 1e-8, 0.01)


def parts(count):
    return meta(count, dtype=torch.bfloat16), meta(count, dtype=torch.int16), meta(-(-count // 16), dtype=torch.int16)


def adamw(count, grad_dtype, factors=None):
    run = Run(*parts(count), meta(count, dtype=grad_dtype), meta(count), meta(count))
    backend.adamw_many(Update([run, run], STEP, factors=factors))


def adamw_packed(count):
    run = Run(*parts(count), *3 * [meta(count)])
    triton_packed.drafts_after(Update([run], STEP), 2 * [room_for(meta(count))[0]])


# Triton compiles a count of 32 bits and one of 64 bits apart.
CASES = {
    "adamw, compressed moments": Case(lambda: adamw_packed(2**24), cuda_only=True),
    "split": Case(lambda: backend.split(meta(5000), *parts(5000))),
    "merge": Case(lambda: backend.merge(*parts(2**33), meta(2**33))),
    "adamw, aligned fp32 gradients": Case(lambda: adamw(2**33, torch.float32)),
    "adamw, ragged bf16 gradients, skipping": Case(lambda: adamw(5001, torch.bfloat16, meta(4))),
}
