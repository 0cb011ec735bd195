"""Faults of the architectures. The first four are stock Megatron's, with our repairs taken out."""

from conformance.faults.fault import Fault, Faults

fault = Faults("models", "models")

_LATENT, _ROTARY, _MTP = (f"megatron/models/{name}.py" for name in ("latent_attention", "rotary", "mtp"))
_FLAGS = "megatron/flags/models.py"
_FORMULAS = "test_formulas.py::test_"

FAULTS: tuple[Fault, ...] = (
    fault(
        "rotary-key-learns-from-one-rank",
        "under TP, the key that all heads share gets the gradient of some heads only",
        {_LATENT: {"    dist.all_reduce(key, group=group)\n": ""}},
        f"{_FORMULAS}latent_attention",
    ),
    fault(
        "latent-norm-gradient-is-summed",
        "under TP without sequence parallelism, the query norm's gradient is TP times too large",
        {_LATENT: {"other=ranks": "other=1"}},
        f"{_FORMULAS}latent_attention",
    ),
    fault(
        "mtp-loss-is-a-mean-of-means",
        "under CP, each rank divides by its own count of tokens",
        {_MTP: {"total / group.size()": "(chunks[group.rank()] + chunks[-1 - group.rank()]).sum()"}},
        f"{_FORMULAS}multi_token_prediction",
    ),
    fault(
        "geglu-takes-the-tanh-form",
        "with biases, Megatron's fusion changes the activation",
        {_FLAGS: {"config.bias_activation_fusion = True, False": "config.bias_activation_fusion = True, True"}},
        f"{_FORMULAS}geglu_takes_the_exact_gelu",
    ),
    fault(
        "yarn-softmax-takes-the-other-mscale",
        "the scores grow with mscale instead of mscale_all_dim",
        {_FLAGS: {"= options.rope_scaling_mscale_all_dim": "= options.rope_scaling_mscale"}},
        f"{_FORMULAS}latent_attention",
    ),
    fault(
        "yarn-tables-keep-their-size",
        "the factor of the cosines and sines is dropped",
        {_ROTARY: {'kwargs["mscale"] = factor': "pass"}},
        f"{_FORMULAS}rotary_scaling",
    ),
    fault(
        "yarn-ramp-ends-early",
        "the end of the ramp is rounded down",
        {_ROTARY: {"math.ceil(last)": "math.floor(last)"}},
        f"{_FORMULAS}rotary_scaling",
    ),
    fault(
        "yarn-takes-the-flag-for-ordinary-attention",
        "MindSpeed-LLM takes that factor from the two lengths",
        {_ROTARY: {"factor = model.max_sequence_length / original": "pass"}},
        f"{_FORMULAS}rotary_scaling",
    ),
    fault(
        "llama3-ramp-runs-backwards",
        "the fast pairs are stretched, and the slow ones kept",
        {_ROTARY: {"(high - plain * length / math.tau)": "(plain * length / math.tau - low)"}},
        f"{_FORMULAS}rotary_scaling",
    ),
    fault(
        "mtp-takes-normed-states",
        "a script of MindSpeed-LLM gets Megatron's MTP",
        {_MTP: {'"hidden_states": hidden, ': ""}},
        f"{_FORMULAS}multi_token_prediction",
    ),
    fault(
        "mtp-documents-move-by-one-at-any-depth",
        "the second depth sees into the document before",
        {_MTP: {"(places + depth)": "(places + 1)"}},
        f"{_FORMULAS}multi_token_prediction",
    ),
    fault(
        "dense-bias-is-not-summed",
        "under sequence parallelism, each rank's bias learns from its own tokens",
        {"megatron/models/biases.py": {"=linear.sequence_parallel": "=False"}},
        f"{_FORMULAS}biases",
    ),
    fault(
        "split-up-projections-are-joined-whole",
        "MindSpeed-LLM's two parts are put end to end, and not head by head",
        {
            "megatron/models/checkpoints.py": {
                "torch.cat(by_head, dim=1).flatten(0, 1)": "torch.cat([part.flatten(0, 1) for part in by_head])"
            }
        },
        "test_features.py::test_mindspeed_llms_weights_load",
    ),
)
