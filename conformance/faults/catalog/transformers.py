"""Faults between transformers and our features."""

from conformance.faults.fault import Faults

in_experts, in_trainer = Faults("experts", "transformers"), Faults("master-weights", "transformers")

FAULTS = (
    in_experts(
        "square-weights-are-transposed",
        "the weights' layout is guessed from their shapes, which cannot tell where two widths are equal",
        {"transformers/experts.py": {"w2.mT\n": "w2.mT\n    elif w2.shape[1] == w2.shape[2]:\n        w2 = w2.mT\n"}},
        "test_experts.py::test_a_model_equals_eager",
    ),
    in_experts(
        "second-bias-lacks-its-probability",
        "the probability weighs the activation, and the bias after it is added in full",
        {"experts/general.py": {"experts.b2, scales.to(rows.dtype)": "experts.b2, rows.new_ones(len(rows))"}},
        "test_experts.py::test_a_model_equals_eager",
    ),
    in_experts(
        "activation-is-read-from-the-config",
        "a model whose activation was replaced still runs the one that its config names",
        {
            "transformers/experts.py": {
                "    function = module.act_fn\n": "    function = activations.ACT2FN[module.config.hidden_act]\n"
            }
        },
        "test_experts.py::test_the_activation_is_the_one_that_eager_runs",
    ),
    in_trainer(
        "trainers-betas-are-dropped",
        "the optimizer that replaces Trainer's gets only the learning rate",
        {"transformers/trainer.py": {"{**settings, ": '{"lr": settings["lr"], '}},
        "test_trainer.py::test_in_fp32_it_trains_as_stock_does",
    ),
)
