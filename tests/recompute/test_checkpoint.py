"""What `CheckpointWithoutOutput` does at the edges: memory that is not its own, nesting, leaks and misuse."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint as torch_checkpoint

from mindspeed_npu import compress_activations
from mindspeed_npu.recompute import CheckpointWithoutOutput, rewinding


@pytest.fixture
def x():
    return torch.randn(4, 6, generator=torch.Generator().manual_seed(0)).requires_grad_()


@pytest.fixture
def weight():
    return torch.randn(6, 6, generator=torch.Generator().manual_seed(1)).requires_grad_()


def through(function, x, weight):
    """Returns the function's output, discarded if it may be, and its consumer's result."""
    checkpoint = CheckpointWithoutOutput()
    hidden = checkpoint.checkpoint(function, x)
    y = hidden @ weight
    checkpoint.discard_output_and_register_recompute(y)
    return hidden, y


def is_freed(tensor):
    return tensor.untyped_storage().nbytes() == 0


def assert_same_gradients(y, plain, *inputs):
    for ours, theirs in zip(
        torch.autograd.grad(y.sum(), inputs), torch.autograd.grad(plain.sum(), inputs), strict=True
    ):
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize("kind", ["argument", "view", "parameter", "closure"])
def test_memory_that_the_function_did_not_make_is_kept(kind, x, weight):
    earlier = x * 2
    function = {
        "argument": lambda x: x,
        "view": lambda x: x[1:],
        "parameter": lambda _: weight.t(),
        "closure": lambda _: earlier[:2],
    }[kind]
    hidden, _ = through(function, x + 1, weight)
    assert not is_freed(hidden)


def test_an_output_changed_in_place_is_kept(x, weight):
    checkpoint = CheckpointWithoutOutput()
    hidden = checkpoint.checkpoint(F.gelu, x).mul_(3)
    y = hidden @ weight
    checkpoint.discard_output_and_register_recompute(y)
    assert_same_gradients(y, F.gelu(x).mul_(3) @ weight, x, weight)


def test_an_output_shared_with_numpy_is_kept(x, weight):
    def shared(x):
        hidden = F.gelu(x)
        hidden.detach().numpy()
        return hidden

    hidden, _ = through(shared, x, weight)
    assert not is_freed(hidden)


def test_nothing_is_freed_if_no_gradient_will_come(x, weight):
    checkpoint = CheckpointWithoutOutput()
    hidden = checkpoint.checkpoint(F.gelu, x)
    checkpoint.discard_output_and_register_recompute((hidden @ weight).detach())
    assert not is_freed(hidden)


def test_an_output_that_is_also_the_consumers_result_is_kept(x):
    checkpoint = CheckpointWithoutOutput()
    y = checkpoint.checkpoint(F.gelu, x).view(-1)
    checkpoint.discard_output_and_register_recompute(y)
    assert not is_freed(y)


def test_it_works_inside_compression():
    x = torch.randn(256, 256, generator=torch.Generator().manual_seed(0)).bfloat16().requires_grad_()
    with compress_activations() as stats:
        hidden, y = through(F.gelu, x + 1, x)
    assert is_freed(hidden)
    assert stats.stored_bytes < stats.raw_bytes
    assert_same_gradients(y, F.gelu(x + 1) @ x, x)


def test_a_hooked_view_may_change_in_place(x, weight):
    checkpoint = CheckpointWithoutOutput()
    hidden = checkpoint.checkpoint(F.gelu, x)
    y = (hidden @ weight).view(-1)
    checkpoint.discard_output_and_register_recompute(y)
    assert is_freed(hidden)
    assert_same_gradients(y.mul_(2), F.gelu(x) @ weight * 2, x, weight)


@pytest.mark.parametrize("outer", ["ours", "ours by hand", "torch"])
def test_it_nests_in_another_checkpoint(outer, x, weight):
    def inner(x):
        return through(F.gelu, x, weight)[1].tanh()

    if outer == "torch":
        y = torch_checkpoint(inner, x, use_reentrant=False) @ weight
    elif outer == "ours":
        _, y = through(inner, x, weight)
    else:
        checkpoint = CheckpointWithoutOutput()
        y = checkpoint.checkpoint(inner, x) @ weight
        checkpoint.discard_output()
        checkpoint.recompute()
    assert_same_gradients(y, (F.gelu(x) @ weight).tanh() @ weight, x, weight)


def test_a_discarded_output_may_be_the_next_checkpoints_argument(x, weight):
    first, second = CheckpointWithoutOutput(), CheckpointWithoutOutput()
    a = first.checkpoint(F.gelu, x)
    b = second.checkpoint(torch.sin, a)
    first.discard_output_and_register_recompute(b)
    y = b @ weight
    second.discard_output_and_register_recompute(y)
    assert is_freed(a)
    assert is_freed(b)
    assert_same_gradients(y, F.gelu(x).sin() @ weight, x, weight)


@pytest.mark.parametrize("changed", ["argument", "closure"])
def test_a_change_before_backward_raises(changed, x, weight):
    argument, scale = x + 1, torch.ones(6)
    _, y = through(lambda x: x * scale, argument, weight)
    (argument if changed == "argument" else scale).add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_a_change_to_an_argument_in_a_container_raises(x, weight):
    shift = torch.ones(6)
    _, y = through(lambda given: (given["x"] + given["shifts"][0]).sin(), {"x": x, "shifts": [shift]}, weight)
    shift.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@pytest.mark.parametrize(
    "second",
    [lambda x: x.sin().sin(), lambda x: x.T.sin(), lambda x: x.double().sin().float(), lambda x: x.sin().double()],
    ids=["saves more", "another shape", "another dtype", "another output"],
)
def test_a_function_that_takes_another_course_raises(x, weight, second):
    courses = iter([torch.sin, second])
    _, y = through(lambda x: next(courses)(x), x, weight)
    with pytest.raises(RuntimeError, match="another course"):
        y.sum().backward()


def test_autocast_is_restored(x, weight):
    with torch.autocast("cpu", torch.bfloat16):
        hidden, y = through(lambda x: x @ weight, x, weight)
    with torch.autocast("cpu", torch.bfloat16):
        plain = x @ weight @ weight
    assert is_freed(hidden)
    assert_same_gradients(y, plain, x, weight)


@pytest.mark.parametrize("settings", [(True, torch.float16, False), (False, torch.bfloat16, True)], ids=str)
def test_a_rerun_has_each_setting_of_the_first_runs_autocast(x, settings):
    def note(x):
        seen.append(
            (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"), torch.is_autocast_cache_enabled())
        )

    seen, checkpoint, (enabled, dtype, caches) = [], CheckpointWithoutOutput(), settings
    with torch.autocast("cpu", dtype, enabled, caches):
        checkpoint.checkpoint(note, x)
    with torch.autocast("cpu", torch.bfloat16, not enabled, not caches):
        checkpoint.recompute()
    assert seen == [settings, settings]


def test_constants_keep_their_places_and_each_dense_output_is_freed_and_refilled(x):
    def function(first, x, second):
        return None, x.to_sparse(), x.sin() * first, x[0].cos() - second

    checkpoint = CheckpointWithoutOutput()
    outputs = checkpoint.checkpoint(function, 2, x, 3)[2:]
    checkpoint.discard_output()
    assert all(map(is_freed, outputs))
    checkpoint.recompute()
    assert all(map(torch.equal, outputs, function(2, x, 3)[2:]))


def test_a_rerun_first_refills_an_argument_that_another_checkpoint_has_discarded(x):
    first, second = CheckpointWithoutOutput(), CheckpointWithoutOutput()
    output = second.checkpoint(torch.sin, first.checkpoint(F.gelu, x))
    first.discard_output()
    second.discard_output()
    second.recompute()
    assert torch.equal(output, F.gelu(x).sin())


def test_a_view_that_is_changed_in_place_refills_the_output_before_its_consumer_reads_it(x, weight):
    checkpoint = CheckpointWithoutOutput()
    hidden = checkpoint.checkpoint(F.gelu, x)
    product = hidden @ weight
    checkpoint.discard_output_and_register_recompute(view := product.view(-1))
    freed = []
    product.grad_fn.register_prehook(lambda _: freed.append(is_freed(hidden)))
    view.mul_(2).sum().backward()
    assert freed == [False]


def test_nothing_is_discarded_during_backward(x):
    checkpoint = CheckpointWithoutOutput()
    hidden, leaf = checkpoint.checkpoint(F.gelu, x), torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: checkpoint.discard_output())
    leaf.backward()
    assert not is_freed(hidden)


def test_further_state_is_rewound_and_put_back(x):
    generator = torch.Generator().manual_seed(2)
    checkpoint = CheckpointWithoutOutput()
    with rewinding(generator.get_state, generator.set_state):
        hidden = checkpoint.checkpoint(lambda x: x * torch.rand(x.shape, generator=generator), x)
    first = hidden.clone()
    checkpoint.discard_output()
    before = generator.manual_seed(3).get_state()
    checkpoint.recompute()
    assert torch.equal(hidden, first)
    assert torch.equal(generator.get_state(), before)


def test_the_callers_hooks_see_the_argument_and_nothing_that_the_function_saves(x, weight):
    seen = []

    def pack(tensor):
        seen.append(tensor.data_ptr())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        CheckpointWithoutOutput().checkpoint(lambda x: x.exp().sin(), x)
    assert seen == [x.data_ptr()]


@pytest.mark.parametrize("backward", [False, True])
def test_nothing_outlives_its_use_even_without_the_collector(backward, x, weight):
    gc.disable()
    try:
        argument = x + 1
        hidden, y = through(torch.sigmoid, argument, weight)
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in (argument, hidden)]
        del argument, hidden
        if backward:
            y.sum().backward()
        else:
            del y
        assert [storage() for storage in storages] == [None, None]
    finally:
        gc.enable()


@pytest.mark.depth("default")
def test_a_caller_may_be_compiled(x, weight):
    expected = torch.autograd.grad((F.gelu(x) @ weight).sum(), [x, weight])
    # An earlier test's `enable()` may have turned compilation off.
    with torch.compiler.set_stance("default"):
        y = torch.compile(lambda: through(F.gelu, x, weight)[1], backend="eager")()
    assert all(map(torch.equal, torch.autograd.grad(y.sum(), [x, weight]), expected))
