"""Faults in routing. The first four are in MindSpeed-LLM's or Megatron's source."""

from conformance.faults.fault import Faults

fault = Faults("models", "router")

_ROUTING, _BALANCE, _PATCHES = (f"megatron/router/{name}.py" for name in ("routing", "balance", "__init__"))
_FORMULA = "test_formulas.py::test_a_router_follows_its_formula"
_SHARED = "test_formulas.py::test_ranks_that_share_a_sequence_route_it_as_one"
_COUNTS = "test_formulas.py::test_each_token_is_counted_once_and_moves_the_bias"

FAULTS = (
    fault(
        "sequences-are-cut-batch-first",
        "the sequence-wise loss takes [sequence, batch] for [batch, sequence], and mixes the sequences",
        {
            _BALANCE: {
                "marks.unflatten(0, (-1, sequences)).sum(0)": "marks.unflatten(0, (sequences, -1)).sum(1)",
                "scores.unflatten(0, (-1, sequences)).sum(0)": "scores.unflatten(0, (sequences, -1)).sum(1)",
            }
        },
        _FORMULA,
    ),
    fault(
        "loads-are-those-of-one-rank",
        "under sequence parallelism each rank balances its own piece of the sequence",
        {_BALANCE: {"dist.all_reduce(totals, group=peers)": "totals *= peers.size()"}},
        _SHARED,
    ),
    fault(
        "tokens-are-counted-in-bf16",
        "above 256 tokens the counts round, and the expert bias follows them",
        {_PATCHES: {".element_size() < buffer.element_size()": ".element_size() < 0"}},
        _COUNTS,
    ),
    fault(
        "a-dropped-token-divides-by-zero",
        "--norm-topk-prob gives NaN for a token that lost all its experts at capacity",
        {_ROUTING: {"total.masked_fill(total == 0, 1.0)": "total"}},
        "test_formulas.py::test_a_token_that_loses_all_its_experts_gets_no_nan",
    ),
    fault(
        "recomputed-tokens-count-twice",
        "evaluations and both passes of a recompute add to the expert bias's counts",
        {_ROUTING: {"self.enable_expert_bias and torch.is_grad_enabled()": "self.enable_expert_bias"}},
        _COUNTS,
    ),
    fault(
        "the-expert-bias-enters-the-weights",
        "the bias, which is only to steer the choice, also scales the experts' outputs",
        {_ROUTING: {"scores * chosen,": "self._ranks(scores) * chosen,"}},
        _FORMULA,
    ),
    fault(
        "groups-are-ranked-by-their-sums",
        "group_limited_greedy keeps other groups than those with the best expert",
        {_ROUTING: {"grouped.amax(-1)": "grouped.sum(-1)"}},
        _FORMULA,
    ),
    fault(
        "seq-aux-needs-a-balancing-type",
        "with type none, as in DeepSeek-V3's script, --seq-aux adds no loss",
        {_BALANCE: {' or "seq_aux" in read': ""}},
        _FORMULA,
    ),
    fault(
        "messages-are-counted-by-expert",
        "the communication loss counts a token once for each of its experts in a group",
        {_BALANCE: {"(groups, -1)).amax(-1)": "(groups, -1)).sum(-1)"}},
        _FORMULA,
    ),
    fault(
        "every-rank-deals-from-the-first-expert",
        "under --fix-router, a token's experts depend on the layout",
        {_ROUTING: {"[tp.rank() % pieces]": "[0]"}},
        _SHARED,
    ),
    fault(
        "scores-round-before-the-choice",
        "--topk-softmax-in-fp32 still chooses among bf16 scores",
        {_ROUTING: {"logits.float() if self._widens else logits": "logits"}},
        "test_formulas.py::test_the_fp32_flags_keep_close_scores_apart",
    ),
    fault(
        "the-frequency-counts-from-the-first-expert-layer",
        "with --first-k-dense-replace, --moe-layer-freq picks other layers than MindSpeed-LLM",
        {"megatron/flags/router.py": {"and layer % every == 0": "and (layer - first_k) % every == 0"}},
        "test_training.py::test_dense_layers_come_first_and_between",
    ),
)
