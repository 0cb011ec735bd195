"""What every family's `triton.py` shares. Importing this imports Triton."""

import os

from mindspeed_npu.backends.triton_runtime.launching import launch, programs, tuned
from mindspeed_npu.backends.triton_runtime.trial import tried

if os.environ.get("TRITON_INTERPRET") == "1":
    from mindspeed_npu.backends.triton_runtime import interpreter

    interpreter.mend_bfloat16()
    interpreter.spare_needless_work()

__all__ = ["launch", "programs", "tried", "tuned"]
