"""Faults in grouped experts, their dispatchers and their checkpoints."""

from conformance.faults.fault import Faults

fault = Faults("experts", "experts")

FAULTS = (
    fault(
        "probabilities-are-ignored",
        "the layer accepts the routing probabilities and does not apply them",
        {
            "megatron/experts/grouped.py": {
                "run_mlp(tokens, probs,": "run_mlp(tokens, None if probs is None else probs * 0 + 1,"
            }
        },
        "test_layer.py::test_drawn_layers_equal_the_formula",
    ),
    fault(
        "router-is-detached",
        "the probabilities get a gradient of zero",
        {
            "experts/__init__.py": {
                "run_mlp(tokens, probs,": "run_mlp(tokens, None if probs is None else probs.detach() + 0 * probs,"
            }
        },
        "test_arithmetic.py::test_results_are_within_their_bounds",
    ),
    fault(
        "idle-experts-gradient-is-unwritten",
        "an expert without tokens gets whatever was in memory",
        {"backends/experts/portable.py": {"own_out.zero_()": "pass"}},
        "test_behaviour.py::test_idle_experts_get_zero_gradients",
    ),
    fault(
        "idle-rank-has-no-gradient",
        "without any token the weights get no gradient, and so skip decay and momentum",
        {"experts/linear.py": {"if not needs_wgrad:": "if not needs_wgrad or not len(grad):"}},
        "test_behaviour.py::test_idle_experts_get_zero_gradients",
    ),
    fault(
        "recompute-without-tokens-gives-nan",
        "only the recomputing branch lacks the case of no tokens",
        {
            "experts/mlp.py": {
                "    return output": "    return output if len(tokens) else output + fc2.weight.sum() / len(tokens)"
            }
        },
        "test_behaviour.py::test_neither_recompute_nor_a_second_run_changes_a_bit",
    ),
    fault(
        "long-reduction-drops-its-tail",
        "past 256 rows, a weight gradient leaves out the last partial tile",
        {
            "backends/experts/portable.py": {
                "torch.mm(rows.t(), own_grad, out=own_out)": (
                    "kept = len(rows) // 256 * 256 or None; torch.mm(rows[:kept].t(), own_grad[:kept], out=own_out)"
                )
            }
        },
        "test_arithmetic.py::test_small_integers_are_exact",
    ),
    fault(
        "weight-gradient-differs-between-runs",
        "rows are added in any order, as with atomic additions",
        {
            "backends/experts/portable.py": {
                "torch.mm(rows.t(), own_grad,": (
                    "order = torch.randperm(len(rows)); torch.mm(rows[order].t(), own_grad[order],"
                )
            }
        },
        "test_determinism.py",
    ),
    fault(
        "gelu-is-the-tanh-approximation",
        "the activation is off by up to 5e-4",
        {
            "backends/experts/portable.py": {
                "0.5 * (x * -math.sqrt(0.5)).erfc()": "(1.5957691216 * (x + 0.044715 * x**3)).sigmoid()"
            }
        },
        "test_arithmetic.py::test_the_activation_over_its_whole_range",
    ),
    fault(
        "cast-truncates",
        "the activation is cut to bf16 instead of rounded",
        {
            "backends/experts/portable.py": {
                "return inner.to(hidden.dtype)": (
                    "return ((inner.view(torch.int32) & -65536).view(inner.dtype) if hidden.dtype == torch.bfloat16 "
                    "else inner).to(hidden.dtype)"
                )
            }
        },
        "test_arithmetic.py::test_many_rows_are_as_accurate_as_the_formula",
    ),
    fault(
        "padding-is-uninitialized",
        "small experts are batched with whatever was in memory",
        {"backends/experts/cpu/library.py": {"plan.padding, 0)": "plan.padding, operand.new_empty(()))"}},
        "test_arithmetic.py::test_results_are_within_their_bounds",
    ),
    fault(
        "profiling-changes-results",
        "the profiler's marker is applied to real data",
        {
            "megatron/experts/sequential.py": {
                "expert(rows, row_probs)": (
                    "expert(torch.hardshrink(rows) if torch.autograd._profiler_enabled() else rows, row_probs)"
                )
            }
        },
        "test_sequential.py::test_each_expert_is_a_profiler_range",
    ),
    fault(
        "accumulation-flag-does-nothing",
        "the flag for fused accumulation never reaches the operator",
        {"megatron/experts/grouped.py": {"= options.gemm_gradient_accumulation_fusion": "= False"}},
        "test_layer.py::test_main_grad_gets_sums_that_were_never_rounded_to_16_bits",
    ),
    fault(
        "extending-ep-changes-shared-groups",
        "building one layer overrides the process groups of all the others",
        {"megatron/experts/__init__.py": {"copy.copy(groups)": "groups"}},
        "test_callers_groups.py",
    ),
    fault(
        "extending-ep-leaves-experts-sliced",
        "the dense TP group is overridden in place of the experts'",
        {"megatron/experts/__init__.py": {"widened.ep, widened.expt_tp =": "widened.ep, widened.tp ="}},
        "test_construction.py::test_extending_ep_is_expert_tp_1_with_a_wider_ep",
    ),
    fault(
        "whole-experts-start-from-the-dense-rank",
        "under extended EP, initialization on the host fails on all TP ranks but the first",
        {
            "megatron/experts/grouped.py": {
                "[rank_in(self.tp_group) ::": (
                    "[torch.distributed.get_rank() % self.config.tensor_model_parallel_size ::"
                )
            }
        },
        "test_construction.py::test_extending_ep_is_expert_tp_1_with_a_wider_ep",
    ),
    fault(
        "gradient-norm-is-too-small",
        "sliced experts are marked as replicated, so only one TP rank's slice is counted",
        {"megatron/experts/grouped.py": {"(weight, True, tp_axis, 1)": "(weight, False, tp_axis, 1)"}},
        "test_training.py::test_grouped_experts_train_as_stock[expert TP]",
    ),
    fault(
        "expert-replicas-diverge",
        "without EP, whole experts on TP ranks are reduced over the dense group",
        {
            "megatron/experts/grouped.py": {" and tp_size == config.tensor_model_parallel_size": ""},
            "megatron/patches/repairs.py": {"vars(param).update(allreduce=False)": "pass"},
        },
        "test_training.py::test_whole_experts_on_tp_ranks_stay_replicas",
    ),
    fault(
        "checkpoint-swaps-gate-and-up",
        "the halves of a gated projection are saved in each other's place",
        {
            "megatron/experts/checkpoints.py": {
                "enumerate(matrix.chunk(linear.halves))": "enumerate(matrix.chunk(linear.halves)[::-1])"
            }
        },
        "test_construction.py::test_checkpoints_interchange_and_reshard",
    ),
    fault(
        "idle-rank-skips-the-all-to-all",
        "a rank that received no tokens leaves the others waiting in backward",
        {
            "megatron/experts/overlap.py": {
                "        grad_tokens, work = ctx.route.reversed()": """\
        if not len(grad):
            grad_tokens = grad.new_zeros(sum(ctx.route.sent), grad.shape[1])
            return grad_tokens, ctx.late1.compute(), ctx.late2.compute(), None, None, None
        grad_tokens, work = ctx.route.reversed()"""
            }
        },
        "test_layer.py::test_each_path_equals_the_formula",
        hangs=True,
    ),
    fault(
        "hif8-ignores-its-target",
        "HiFloat8 inputs are scaled to the format's largest value",
        {"fp8/recipe.py": {'Scheme("hif8", target=15.0)': 'Scheme("hif8")'}},
        "fp8/test_quantizer.py::test_recipes_have_the_published_formats_ranges_and_tiles",
    ),
    fault(
        "token-gradients-are-read-in-flight",
        "backward goes on without waiting for its all-to-all",
        {"megatron/experts/overlap.py": {"ctx.late1.compute()\n        work.wait()": "ctx.late1.compute()"}},
        "test_layer.py::test_weight_gradients_compute_while_token_gradients_travel",
        emulated=True,
    ),
    fault(
        "host-waits-for-the-counts",
        "every grouped matmul stalls the host",
        {"backends/experts/groups.py": {"if tokens_per_expert.is_cpu:": "if True:"}},
        "test_backends.py::test_the_vendors_operators_run_and_the_host_never_waits",
        emulated=True,
    ),
)
