"""What a process needs before it can judge anything on a CUDA card. Stock torch and Megatron would fail without it."""

import os

import torch


def prepare(*, trains: bool) -> None:
    """Call it on the chosen card, before the first matmul."""
    # The bounds allow a matmul one rounding. cuBLAS may round its partial sums too, and NVIDIA's images choose TF32.
    os.environ["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] = "0"
    matmul = torch.backends.cuda.matmul
    matmul.allow_tf32 = False
    matmul.allow_bf16_reduced_precision_reduction = matmul.allow_fp16_reduced_precision_reduction = False
    if trains:
        # Jobs are compared bit for bit. Megatron combines experts with atomic additions, and compiles its fusions for
        # the first few shapes only, after which they round in other places.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.compiler.set_stance("force_eager")
    # cuBLAS takes megabytes from the allocator at a thread's first matmul, which would count against a saving.
    ones = torch.ones(16, 16, dtype=torch.bfloat16, device=torch.cuda.current_device(), requires_grad=True)
    torch.nn.functional.linear(ones, ones, ones[0]).sum().backward()
