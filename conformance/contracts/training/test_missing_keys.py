"""Our layers translate stock's checkpoints as they load, which must not hide a parameter that is missing."""

from conformance.contract import contract
from conformance.training import Job, Model, Run

OUR_LAYERS = {"fused_norm_linear": True, "moe_grouped_gemm": True}


def load_without_each_parameter(subject, run):
    (model,) = Job(subject, run).models
    complete = model.state_dict()
    for name, _ in model.named_parameters():
        rest = {key: value for key, value in complete.items() if key != name}
        assert model.load_state_dict(rest, strict=False).missing_keys == [name]


@contract(("norm-linear", "experts"), ranks=1, depth="default")
def test_every_missing_parameter_is_reported(ranks):
    for model in (Model(layers=1, norm="LayerNorm", bias=True), Model(layers=1, experts=2)):
        ranks.run(load_without_each_parameter, Run(model=model, options=OUR_LAYERS))
