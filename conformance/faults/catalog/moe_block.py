"""Faults in the permutation of tokens, and in the experts' Triton kernels."""

from conformance.faults.fault import Faults

fault = Faults("experts", "experts")

_VALUES = "test_block.py::test_results_are_within_their_bounds"
_PORTABLE, _ASCEND = "backends/permutation/portable.py", "backends/permutation/ascend.py"
_MOVES, _ARITHMETIC = "backends/permutation/triton_kernels.py", "backends/experts/triton_kernels.py"

# The first-use trials would notice a plainly wrong Triton kernel, so those faults lie where the trials do not look.
FAULTS = (
    fault(
        "negative-index-picks-the-first-expert",
        "a slot that is marked -1 goes to expert 0",
        {_PORTABLE: {"keys.masked_fill_(keys < 0, experts)": "keys.masked_fill_(keys < 0, 0)"}},
        _VALUES,
    ),
    fault(
        "experts-are-sorted-in-bf16",
        "past 256 experts, neighbours are taken for each other",
        {_PORTABLE: {"(routing.choices * descending).topk": "(routing.choices * descending.bfloat16().float()).topk"}},
        _VALUES,
    ),
    fault(
        "rows-are-summed-in-16-bits",
        "a token's sum is rounded after each of its experts",
        {_PORTABLE: {"copies.sum(1, dtype=rows.dtype)": "sum(copies.unbind(1))"}},
        "test_block.py::test_a_tokens_rows_are_summed_in_fp32",
    ),
    fault(
        "sorted-tokens-are-kept",
        "backward keeps the gathered rows, so nothing is saved",
        {"experts/linear.py": {"projection.origin or (x, None)": "x, None"}},
        "test_block.py::test_backward_keeps_at_most_half_of_what_grouped_mm_does",
    ),
    fault(
        "regathered-tokens-lack-their-probabilities",
        "with probabilities on the input, the weight gradient is taken from the plain tokens",
        {
            "megatron/experts/grouped.py": {
                "None if self.config.moe_apply_probs_on_input else self.origin": "self.origin"
            }
        },
        "test_permute_fusion.py::test_with_one_expert_a_token_it_changes_no_bit",
    ),
    fault(
        "vendor-sums-the-spare-rows",
        "NaN in the last expert reaches tokens that never chose it",
        {_ASCEND: {"    if permutation.routed is not None:\n        rows =": "    if False:\n        rows ="}},
        _VALUES,
        emulated=True,
    ),
    fault(
        "vendor-sorts-probabilities-in-bf16",
        "fp32 probabilities are narrowed to suit the operator",
        {_ASCEND: {"    return row_probs, Perm": "    return row_probs.bfloat16().to(probs.dtype), Perm"}},
        "test_permute_fusion.py::test_a_rank_with_all_experts_equals_the_formula",
        emulated=True,
    ),
    fault(
        "counts-are-added-on-the-ai-cpu",
        "the running totals are taken in int64",
        {"backends/experts/groups.py": {"cumsum(0, dtype=torch.int32)": "cumsum(0).int()"}},
        "test_block.py::test_the_host_never_waits_and_nothing_runs_on_the_ai_cpu",
        emulated=True,
    ),
    fault(
        "triton-sums-rows-in-16-bits",
        "the combination rounds after each expert",
        {_MOVES: {"            total += ": "            total = total.to(rows.dtype.element_ty).to(tl.float32) + "}},
        "test_block.py::test_a_tokens_rows_are_summed_in_fp32",
    ),
    fault(
        "triton-sigmoid-overflows",
        "a gate above 88 gives NaN",
        {_ARITHMETIC: {"1 / (1 + tl.exp(-x))": "tl.exp(x) / (1 + tl.exp(x))"}},
        "test_arithmetic.py::test_the_activation_over_its_whole_range",
    ),
    fault(
        "triton-rounds-the-weight-gradient",
        "the sum passes through 16 bits on its way to main_grad",
        {_ARITHMETIC: {"inside, 0) + total,": "inside, 0) + total.to(x.dtype.element_ty).to(tl.float32),"}},
        "test_arithmetic.py::test_weight_gradients_are_added_to_main_grad_exactly",
    ),
)
