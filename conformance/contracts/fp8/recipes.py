"""The recipes that the contracts draw, and what they belong to."""

from hypothesis import strategies as st

from mindspeed_npu.fp8 import Recipe

BOTH_LAYERS = ("norm-linear", "experts")

CURRENT = [
    Recipe("hybrid", "tensorwise"),
    Recipe("hif8", "tensorwise"),
    Recipe("hybrid", "blockwise"),
    Recipe("hybrid", "mxfp8"),
    Recipe("e4m3", "mxfp8-32x32"),
]
# One of each path through the kernels.
EACH_KIND = [Recipe("hybrid", "delayed", margin=1), *CURRENT]


def delayed_recipes():
    return st.builds(
        Recipe,
        st.sampled_from(["e4m3", "hybrid"]),
        st.just("delayed"),
        margin=st.integers(0, 3),
        interval=st.integers(1, 3),
        amax_history_len=st.integers(1, 4),
        amax_compute_algo=st.sampled_from(["most_recent", "max"]),
    )


def recipes():
    scalings = st.sampled_from(["tensorwise", "blockwise", "mxfp8", "mxfp8-32x32"])
    current = st.builds(Recipe, st.sampled_from(["e4m3", "hybrid"]), scalings)
    return st.one_of(st.sampled_from(CURRENT), current, delayed_recipes())
