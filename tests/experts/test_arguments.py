import pytest
import torch

import mindspeed_npu


@pytest.mark.parametrize(
    ("name", "activation", "axes"),
    [
        ("tokens", "gelu", "T, H"),
        ("w1", "gelu", "E, H, F"),
        ("w1", "geglu", "E, H, 2F"),
        ("w2", "gelu", "E, F, H"),
        ("tokens_per_expert", "gelu", "E"),
        ("probs", "gelu", "T"),
    ],
)
def test_an_argument_with_other_axes_is_told_the_right_ones_and_one_on_another_device_is_refused(
    name, activation, axes
):
    given = {"tokens": torch.ones(1, 2), "w1": torch.ones(1, 2, 2), "w2": torch.ones(1, 2, 2), "probs": torch.ones(1)}
    given["tokens_per_expert"] = torch.tensor([1])
    with pytest.raises(ValueError, match=rf"^{name} must be \[{axes}\]"):
        mindspeed_npu.grouped_mlp(**given | {name: given[name][None]}, activation=activation)
    with pytest.raises(ValueError, match=rf"^{name if name != 'tokens' else 'w1'} must"):
        mindspeed_npu.grouped_mlp(**given | {name: given[name].to("meta")}, activation=activation)
