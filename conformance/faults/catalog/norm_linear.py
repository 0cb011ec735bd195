"""Faults in the fused norm and linear, in recompute, and in 8-bit scaling."""

from conformance.faults.fault import Faults

fault = Faults("norm-linear", "norm_linear")

_LAYER = "megatron/layernorm_linear/column.py"
_TRITON = "backends/norm/triton_kernels.py"

FAULTS = (
    fault(
        "squares-overflow-in-fp16",
        "the norm squares in the input's dtype",
        {"backends/norm/portable.py": {"(wide * wide).mean(": "(wide * wide).to(rows.dtype).to(wide.dtype).mean("}},
        "test_values.py::test_an_fp16_row_whose_squares_overflow",
    ),
    fault(
        "eps-is-outside-the-root",
        "rows of small values get another scale",
        {"backends/norm/portable.py": {".add_(eps).rsqrt_()": ".sqrt_().add_(eps).reciprocal_()"}},
        "test_values.py::test_the_output_and_every_gradient",
    ),
    fault(
        "sums-differ-between-runs",
        "rows reach the weight's gradient in any order, as with atomic additions",
        {"backends/norm/portable.py": {"(grad * unit).sum(0)": "(grad * unit)[torch.randperm(len(grad))].sum(0)"}},
        "test_determinism.py",
    ),
    fault(
        "padding-counts-in-the-variance",
        "LayerNorm is right only for widths that fill a tile",
        {_TRITON: {"tl.where(is_inside[None, :], values - mean[:, None], 0.0)": "values - mean[:, None]"}},
        "test_values.py::test_the_output_and_every_gradient",
    ),
    fault(
        "wide-rows-lose-their-tail",
        "in a row wider than a tile, backward sums only the whole tiles",
        {_TRITON: {"in range(0, width, COLUMNS):": "in range(0, width - width % COLUMNS, COLUMNS):"}},
        "test_values.py::test_long_reductions",
    ),
    fault(
        "a-program-keeps-only-its-last-rows",
        "the weight's gradient is right only while there are no more tiles than cores",
        {_TRITON: {"weight_sum += grad * unit": "weight_sum = grad * unit"}},
        "test_values.py::test_many_rows_are_as_accurate_and_unbiased_as_the_reference",
    ),
    fault(
        "backward-overwrites-its-gradient",
        "the caller's gradient is used as scratch memory",
        {"layernorm_linear/fused.py": {"grad.sum(0) if needs_bias": "grad.cumsum_(0)[-1:].sum(0) if needs_bias"}},
        "test_values.py::test_the_output_and_every_gradient",
    ),
    fault(
        "zero-centred-gamma-is-ignored",
        "the layer never reads the option",
        {_LAYER: {"self.eps, self.zero_centered_gamma)": "self.eps, False)"}},
        "test_layer.py::test_the_layer_computes_the_formula",
    ),
    fault(
        "norm-bias-starts-at-one",
        "every output of a fresh LayerNorm is shifted",
        {_LAYER: {"self._norm_parameter(stock.weight, 0) if": "self._norm_parameter(stock.weight, 1) if"}},
        "test_layer.py::test_a_fresh_layer_has_stocks_values_and_transformer_engines_names",
    ),
    fault(
        "parameters-are-in-another-order",
        "optimizer state from a TransformerEngine checkpoint lands on the wrong parameters",
        {
            _LAYER: {
                "        self.layer_norm_weight = ": (
                    "        self.weight = stock.weight\n        self.layer_norm_weight = "
                )
            }
        },
        "test_layer.py::test_a_fresh_layer_has_stocks_values_and_transformer_engines_names",
    ),
    fault(
        "bias-is-added-and-returned",
        "with skip_bias_add, the bias counts twice",
        {_LAYER: {"(None, self.bias) if self.skip_bias_add": "(self.bias, self.bias) if self.skip_bias_add"}},
        "test_layer.py::test_the_bias_is_added_or_returned_and_never_both",
    ),
    fault(
        "deferred-wgrad-reads-a-missing-buffer",
        "forward raises if the config defers the embedding's weight gradient",
        {
            _LAYER: {
                "        added, returned = ": (
                    "        self.config.defer_embedding_wgrad_compute and self.grad_output_buffer\n"
                    "        added, returned = "
                )
            }
        },
        "test_layer.py::test_a_config_may_defer_the_embeddings_weight_gradient",
        raises="AttributeError",
    ),
    fault(
        "missing-norm-weight-is-forgiven",
        "a checkpoint without the norm's weight loads without a word",
        {
            _LAYER: {
                'setdefault(f"{prefix}_extra_state")': (
                    'setdefault(f"{prefix}_extra_state"); state_dict.setdefault(f"{prefix}layer_norm_weight", '
                    "module.layer_norm_weight)"
                )
            }
        },
        "training/test_missing_keys.py",
    ),
    fault(
        "accumulation-assumes-main-grad",
        "backward raises for a weight that has no main_grad",
        {"autograd/main_grad.py": {'getattr(weight, "main_grad", None)': "weight.main_grad"}},
        "test_layer.py::test_accumulation_needs_no_main_grad",
        raises="AttributeError",
    ),
    fault(
        "norm-gradients-are-not-summed",
        "with sequence parallelism, each rank keeps its partial gradient, and the replicas drift apart",
        {_LAYER: {"update(sequence_parallel=self.sequence_parallel,": "update(sequence_parallel=False,"}},
        "test_layer.py::test_a_fresh_layer_has_stocks_values_and_transformer_engines_names",
    ),
    fault(
        "norm-counts-on-every-rank-in-clipping",
        "a replicated parameter is marked as sharded, so the gradient's norm is too large",
        {_LAYER: {"allreduce=True)": "allreduce=True, tensor_model_parallel=True)"}},
        "test_training.py::test_training_agrees_with_stock",
    ),
    fault(
        "ring-runs-backwards",
        "from three ranks up, gathered rows arrive in the wrong places",
        {
            "backends/ring.py": {
                "(rank - step) % size, (rank - step - 1) % size": "(rank + step) % size, (rank + step + 1) % size"
            }
        },
        "test_collective_matmul.py::test_the_column_parallel_layer",
    ),
    fault(
        "recompute-frees-its-input",
        "where the function returns its argument, the residual stream loses its storage",
        {"recompute.py": {" and node._sequence_nr() > began and storage not in borrowed": ""}},
        "test_recompute.py::test_no_bit_changes",
    ),
    fault(
        "norm-recompute-assumes-a-dense-mlp",
        "an MoE layer cannot be built with the flag",
        {"megatron/recompute.py": {"in layer.modules():": "in (layer.mlp.linear_fc1, *layer.modules()):"}},
        "test_training.py::test_recompute_changes_no_bit[experts-with-biases]",
        raises="AttributeError",
    ),
    fault(
        "recompute-draws-new-random-numbers",
        "the rerun has another dropout mask",
        {"recompute.py": {"state.set(value)": "pass"}},
        "test_recompute.py::test_no_bit_changes",
    ),
    fault(
        "recompute-forgets-8-bit-scales",
        "the rerun does not have the scales of the first run",
        {"recompute.py": {"replayable(function)": "function"}},
        "fp8/test_delayed.py::test_a_rerun_has_the_scales_of_its_first_run_and_records_nothing",
    ),
    fault(
        "amax-spike-never-expires",
        "only the newest slot of the history changes",
        {
            "fp8/delayed.py": {
                "torch.cat([amax, self._amaxes[:-1]])": (
                    "torch.cat([amax, torch.maximum(self._amaxes[:-1], self._amaxes[1:])])"
                )
            }
        },
        "fp8/test_delayed.py::test_each_call_uses_the_scales_of_its_history",
    ),
    fault(
        "8-bit-sequence-parallel-drops-the-bias",
        "one of four paths never adds the bias",
        {
            "layernorm_linear/column.py": {
                ".wait(), weight, bias)": (
                    ".wait(), weight, None if self._matmuls.quantized and self._plan.sequence_parallel else bias)"
                )
            }
        },
        "fp8/test_layers.py::test_parallel_norm_linear_is_right_at_each_stage",
    ),
    fault(
        "matmul-reads-the-gather-in-flight",
        "a collective's result is used without waiting for it",
        {"layernorm_linear/column.py": {"self._work.wait()": "pass"}},
        "test_ranks.py::test_ranks_together_compute_the_whole_with_or_without_recompute",
        emulated=True,
    ),
)
