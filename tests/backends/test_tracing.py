import numpy as np
import pytest
from numba import njit

from mindspeed_npu.backends.tracing import compiled_inline


def test_pythons_if_on_a_traced_value_is_an_error():
    """It would silently take one branch for all data."""

    @compiled_inline
    def clamp_first(code, values):
        if values[0] < 0.0:
            values[0] = values[0] * 0.0

    with pytest.raises(TypeError, match="unknown until the kernel runs"):
        njit(lambda values: clamp_first(values))(np.zeros(1, np.float32))
