"""Faults in attention, rotary positions and the fused SwiGLU."""

from conformance.faults.fault import Faults

fault = Faults("attention", "attention")

_SIGHT, _PORTABLE, _ASCEND = (f"backends/attention/{name}.py" for name in ("sight", "portable", "ascend"))
_CORE, _FUSIONS = (f"megatron/attention/{name}.py" for name in ("core", "fusions"))
_BOUNDS = "test_attend.py::test_results_are_within_their_bounds"
_KEYS = "test_attend.py::test_a_query_sees_exactly_its_keys"
_ROTATIONS = "test_pointwise.py::test_rotations_are_within_their_bounds"
_STOCK = "test_core_attention.py::test_it_computes_what_stock_does_on_a_dense_mask"

FAULTS = (
    fault(
        "documents-with-one-number-see-each-other",
        "document numbers are compared, and not their runs",
        {
            _SIGHT: {
                "(runs[:, None, rows, None] != runs[:, None, None, columns])": (
                    "(self.documents[:, None, rows, None] != self.documents[:, None, None, columns]).to(device)"
                )
            }
        },
        _KEYS,
    ),
    fault(
        "window-is-one-key-short",
        "the oldest key of a window is hidden",
        {_SIGHT: {"places < own - self.before": "places < own - max(self.before - 1, 0)"}},
        _KEYS,
    ),
    fault(
        "cached-keys-are-aligned-at-the-start",
        "with more keys than queries, the first query sees only the first key",
        {_PORTABLE: {"sight.after == 0 and queries == keys": "sight.after == 0"}},
        _KEYS,
    ),
    fault(
        "scale-follows-the-values-width",
        "where values are narrower than keys, the default scale is theirs",
        {"attention/__init__.py": {"query.shape[3] ** -0.5": "value.shape[3] ** -0.5"}},
        _BOUNDS,
    ),
    fault(
        "key-heads-are-tiled",
        "where key heads must be repeated, neighbouring queries get different ones",
        {
            _PORTABLE: {
                "each.repeat_interleave(q.shape[1] // each.shape[1], dim=1)": (
                    "each.repeat(1, q.shape[1] // each.shape[1], 1, 1)"
                )
            }
        },
        "test_attend.py::test_backward_drops_the_weights_that_forward_dropped",
    ),
    fault(
        "attention-rerun-draws-new-dropout",
        "backward drops other weights than forward did",
        {_PORTABLE: {"preserve_rng_state=dropout > 0": "preserve_rng_state=False"}},
        "test_attend.py::test_backward_drops_the_weights_that_forward_dropped",
    ),
    fault(
        "packed-attention-keeps-its-mask",
        "results are right, and each layer keeps a number for every pair of tokens",
        {_PORTABLE: {"rerunning(masked, rows,": "masked(rows,"}},
        "test_savings.py::test_nothing_is_kept_for_a_pair_of_tokens",
    ),
    fault(
        "rotary-backward-turns-forward",
        "the gradient is turned the same way as the input",
        {"attention/pointwise.py": {"grad, -angles": "grad, angles"}},
        _ROTATIONS,
    ),
    fault(
        "rotary-angles-are-rounded",
        "the angles pass through 16 bits, which blurs late positions",
        {_PORTABLE: {"(angles.cos(), angles.sin())": "(angles.to(dtype).cos(), angles.to(dtype).sin())"}},
        _ROTATIONS,
    ),
    fault(
        "swiglu-gates-with-the-second-half",
        "the gate and the up projection are swapped",
        {
            "attention/pointwise.py": {
                "x.reshape(-1, x.shape[-1])": "x.roll(x.shape[-1] // 2, -1).reshape(-1, x.shape[-1])"
            }
        },
        "test_pointwise.py::test_swiglu_is_within_its_bounds",
    ),
    fault(
        "fused-swiglu-drops-the-bias",
        "the first projection's bias is left out",
        {_FUSIONS: {"projected + bias)": "projected + 0 * bias)"}},
        "test_training.py::test_each_trains_as_stock_does_and_really_runs",
    ),
    fault(
        "fused-rotary-drops-yarns-scale",
        "the fused kernel ignores mscale",
        {_FUSIONS: {"scale=float(mscale)": "scale=1.0"}},
        "test_layers.py::test_both_kernels_run_and_give_stocks_results",
    ),
    fault(
        "latent-rerun-is-not-fused",
        "MLA's recomputed queries and keys round differently from the first ones",
        {_FUSIONS: {"partial(_marked, True, run_function)": "run_function"}},
        "test_layers.py::test_a_recompute_in_latent_attention_changes_no_bit",
    ),
    fault(
        "flash-attention-keeps-the-layer-scaling",
        "scores stay divided by the layer's number",
        {_CORE: {" * (core.scale_mask_softmax.scale or 1)": ""}},
        _STOCK,
    ),
    fault(
        "window-needs-flash-attention",
        "without the flag, a sliding window is accepted and ignored",
        {_CORE: {'getattr(core, "window", None) or packed_seq_params': "packed_seq_params"}},
        _STOCK,
    ),
    fault(
        "even-layers-get-the-window",
        "the interleaved window counts layers from 0",
        {"megatron/flags/attention.py": {"and layer % 2:": "and (layer - 1) % 2:"}},
        _STOCK,
    ),
    fault(
        "tensor-parallel-ranks-drop-alike",
        "attention's dropout draws from the generator that all ranks share",
        {_CORE: {"if dropout and not core.config.sequence_parallel": "if False"}},
        "test_core_attention.py::test_dropout_draws_from_the_tensor_parallel_generator",
    ),
    fault(
        "causal-mode-has-no-mask",
        "without the compressed mask the vendor's operator ignores the mode, and queries see the future",
        {_ASCEND: {'"atten_mask": compressed_mask(query.device), "sparse_mode": _CAUSAL': '"sparse_mode": _CAUSAL'}},
        _KEYS,
        emulated=True,
    ),
    fault(
        "causal-mode-starts-top-left",
        "mode 2 stands for mode 3, which shows only with more keys than queries",
        {_ASCEND: {"= 1, 3, 4": "= 1, 2, 4"}},
        _KEYS,
        emulated=True,
    ),
    fault(
        "band-is-one-key-short",
        "the operator's pre_tockens is taken to count the query's own key",
        {_ASCEND: {'"pre_tockens": before': '"pre_tockens": max(before - 1, 0)'}},
        _KEYS,
        emulated=True,
    ),
    fault(
        "packed-samples-are-interleaved",
        "tokens go to the operator position by position, which is right only for one sample",
        {
            _ASCEND: {
                "each.transpose(0, 1).flatten(0, 1)": "each.flatten(0, 1)",
                "(samples, queries)).transpose(0, 1)": "(queries, samples))",
            }
        },
        _KEYS,
        emulated=True,
    ),
    fault(
        "later-documents-read-the-first-tokens",
        "beyond the 1024 documents of one call, the next call starts at the first token again",
        {_ASCEND: {"each[start : start + own[-1]]": "each[: own[-1]]"}},
        "test_attend.py::test_large_sizes_are_within_their_bounds",
        emulated=True,
    ),
    fault(
        "vendor-rotary-drops-a-large-scale",
        "a scale that the tables cannot hold is lost",
        {_ASCEND: {"turned if fits else turned.mul_(scale)": "turned"}},
        _ROTATIONS,
        emulated=True,
    ),
)
