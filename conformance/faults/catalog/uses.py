"""Faults that one plain call does not show: in state that outlives a call, and in how an operator meets autograd."""

from conformance.faults.fault import Faults

norm, experts = Faults("norm-linear", "norm_linear"), Faults("experts", "experts")
attention = Faults("attention", "attention")

_FUSED, _ANY_USE = "layernorm_linear/fused.py", "test_uses.py::test_any_use_gives_what_a_plain_call_gives"

FAULTS = (
    norm(
        "saved-tensors-are-read-twice",
        "backward raises inside a non-reentrant checkpoint",
        {_FUSED: {"        grad = as_rows(grad)\n": "        grad, weight = as_rows(grad), ctx.saved_tensors[-1]\n"}},
        _ANY_USE,
    ),
    norm(
        "normed-rows-are-freed-by-backward",
        "a second backward pass gives the weight no gradient",
        {
            _FUSED: {
                "        grad_bias = grad.sum(0)": (
                    "        grad_weight, ctx.freed = None if hasattr(ctx, 'freed') else grad_weight, True\n"
                    "        grad_bias = grad.sum(0)"
                )
            }
        },
        _ANY_USE,
    ),
    experts(
        "evaluation-overwrites-its-input",
        "under no_grad, the result is written into the tokens",
        {
            "experts/mlp.py": {
                "    hidden = fc1(tokens)\n": (
                    "    hidden = fc1(tokens)\n    if not torch.is_grad_enabled():\n"
                    "        run = torch.enable_grad()(run_mlp)\n"
                    "        return tokens.copy_(run(tokens, probs, fc1, fc2, activation, False))\n"
                )
            }
        },
        _ANY_USE,
    ),
    experts(
        "weight-gradient-is-lost-under-hooks",
        "backward knows its weight by identity, and saved-tensor hooks hand it another object",
        {
            "experts/linear.py": {
                "        if not needs_wgrad:\n": (
                    "        if not needs_wgrad or (needs_dgrad and weight is not projection.weight):\n"
                )
            }
        },
        _ANY_USE,
    ),
    attention(
        "backward-reads-the-callers-documents",
        "the mask is built again from a buffer that holds the next batch by then",
        {"backends/attention/portable.py": {"sight.documents.clone()": "sight.documents"}},
        "test_uses.py::test_any_use_of_attend",
    ),
    attention(
        "rotary-angles-are-cached-by-version",
        "angles that were written through .data turn as they did before",
        {
            "attention/pointwise.py": {
                "    width = 2 * angles.shape[3]\n": (
                    "    width = 2 * angles.shape[3]\n    if not angles.is_inference():\n"
                    "        angles = vars(angles).setdefault(f'copy{angles._version}', angles.clone())\n"
                )
            }
        },
        "test_uses.py::test_any_use_of_rotate",
    ),
)
