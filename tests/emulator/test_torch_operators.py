"""torch's own operators give on the emulated NPU what they give on the CPU, gradients included."""

import threading

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.emulator

# x is [6, 8], and i holds five of its rows.
CALLS = [
    lambda x, i: x[x > 0],
    lambda x, i: x[:, x[0] > 0],
    lambda x, i: x[i],
    lambda x, i: x.clone().index_put_((x > 0,), x.new_zeros(())),
    lambda x, i: x.clone().index_put_((x > 0,), x[x > 0] * 2),
    lambda x, i: x.index_put((x[:, 0] > 0,), x[0] * 2),
    lambda x, i: i.short().index_put_((i > 0,), i.new_ones((), dtype=torch.int16)),
    lambda x, i: x.clone().index_put_((i,), x[:5], accumulate=True),
    lambda x, i: x.detach().clone().masked_fill_(x > 0, 2),
    lambda x, i: x.masked_select(x > 0),
    lambda x, i: x.nonzero(),
    lambda x, i: torch.where(x > 0),
    lambda x, i: torch.where(x > 0, x, 0.0),
    lambda x, i: torch.unique(i),
    lambda x, i: torch.unique(i, return_inverse=True, return_counts=True),
    lambda x, i: torch.unique_consecutive(i, return_counts=True),
    lambda x, i: torch.unique(i[None], dim=1),
    lambda x, i: i.bincount(minlength=8),
    lambda x, i: i.argsort(stable=True),
    lambda x, i: x.argsort(descending=True),
    lambda x, i: x.sort(1),
    lambda x, i: x.topk(2),
    lambda x, i: functional.one_hot(i),
    lambda x, i: functional.one_hot(i, 9),
    lambda x, i: x[:5].repeat_interleave(i, 0),
    lambda x, i: x[:5].repeat_interleave(i, 0, output_size=11),
    lambda x, i: x.repeat_interleave(2, 1),
    lambda x, i: x.repeat_interleave(2),
    lambda x, i: torch.repeat_interleave(i),
    lambda x, i: x.softmax(-1),
    lambda x, i: x.bfloat16().softmax(-1, dtype=torch.float32),
    lambda x, i: x.log_softmax(0),
    lambda x, i: x.gather(1, i[None].expand(3, 5)),
    lambda x, i: x.scatter(1, i[None, 1:3], x[:1, :2]),
    lambda x, i: x.scatter_add(1, i[None], x[:1, :5]),
    lambda x, i: x.index_add(0, i, x[:5]),
    lambda x, i: x.index_select(0, i),
    lambda x, i: x.index_copy(0, i[1:3], x[:2]),
    lambda x, i: functional.embedding(i, x),
    lambda x, i: functional.cross_entropy(x[:5], i),
    lambda x, i: functional.nll_loss(x[:5], i, reduction="sum"),
    lambda x, i: functional.mse_loss(x, x.flip(0)),
    lambda x, i: functional.l1_loss(x, x.flip(0)),
    lambda x, i: functional.kl_div(x, x.flip(0).softmax(1), reduction="sum"),
    lambda x, i: functional.binary_cross_entropy_with_logits(x, x.detach().sigmoid().flip(0)),
    lambda x, i: functional.layer_norm(x, (8,), x[0], x[1]),
    lambda x, i: functional.layer_norm(x, (8,)),
    lambda x, i: functional.rms_norm(x, (8,), x[0]),
    lambda x, i: functional.batch_norm(x, x.new_zeros(8), x.new_ones(8), x[0], x[1], True),
    lambda x, i: functional.group_norm(x.view(2, 4, 6), 2),
    lambda x, i: (
        functional.gelu(x)
        + functional.gelu(x, approximate="tanh")
        + functional.silu(x)
        + functional.relu(x)
        + functional.softplus(x)
        + functional.leaky_relu(x)
        + functional.elu(x)
    ),
    lambda x, i: functional.logsigmoid(x),
    lambda x, i: functional.mish(x),
    lambda x, i: functional.prelu(x, x[0]),
    lambda x, i: functional.batch_norm(x, x.new_zeros(8), x.new_ones(8), x[0], x[1]),
    lambda x, i: functional.glu(x),
    lambda x, i: functional.linear(x.view(2, 3, 8), x, x[:, 0]),
    lambda x, i: functional.linear(x.view(2, 3, 8), x),
    lambda x, i: x.view(2, 3, 8) @ x[0],
    lambda x, i: x[0] @ x.view(2, 8, 3),
    lambda x, i: x[0] @ x[1],
    lambda x, i: x @ x[0],
    lambda x, i: x[0] @ x.t(),
    lambda x, i: x[:1, None] @ x.view(2, 8, 3),
    lambda x, i: x @ x.view(2, 8, 3),
    lambda x, i: x.view(2, 1, 3, 8) @ x.view(1, 2, 8, 3),
    lambda x, i: x.view(1, 1, 6, 8) @ x.t(),
    lambda x, i: torch.baddbmm(x.new_empty(2, 3, 3), x.view(2, 3, 8), x.view(2, 8, 3), beta=0, alpha=0.5),
    lambda x, i: torch.einsum("ab,cb->ac", x, x),
    lambda x, i: torch.addmm(x[:, 0], x, x.t()),
    lambda x, i: functional.conv2d(x.view(1, 2, 4, 6), x.view(4, 2, 2, 3), x[0, :4]),
    lambda x, i: functional.conv1d(x.view(1, 2, 24), x.view(4, 2, 6)),
    lambda x, i: functional.max_pool2d(x.view(1, 2, 4, 6), 2),
    lambda x, i: functional.adaptive_avg_pool2d(x.view(1, 2, 4, 6), 2),
    lambda x, i: functional.adaptive_avg_pool2d(x.view(1, 2, 4, 6), 1),
    lambda x, i: functional.avg_pool2d(x.view(1, 2, 4, 6), 2),
    lambda x, i: functional.interpolate(x.view(1, 2, 4, 6), scale_factor=2),
    lambda x, i: functional.pad(x, (1, 2)),
    lambda x, i: functional.scaled_dot_product_attention(*[x.view(1, 2, 3, 8)] * 3, is_causal=True),
    lambda x, i: functional.scaled_dot_product_attention(*[x.view(1, 2, 3, 8)] * 3, attn_mask=x[:3, :3].detach() > -1),
    lambda x, i: functional.scaled_dot_product_attention(*[x.view(1, 2, 3, 8)] * 3, attn_mask=x[:3, :3].detach()),
    lambda x, i: functional.scaled_dot_product_attention(
        x.view(1, 2, 3, 8), *[x.view(1, 1, 6, 8)] * 2, enable_gqa=True
    ),
    lambda x, i: (torch.cat([x, x[:0], x * 2]), torch.stack([x, x])),
    lambda x, i: (
        x.cumsum(0),
        x.prod(1),
        x.var(1),
        x.std(),
        x.norm(),
        x.max(),
        x.max(1),
        x.amin(0),
        x.logsumexp(1),
        x.mean(),
    ),
    lambda x, i: (
        x.tril(),
        x.triu(1),
        x.roll(1, 0),
        x.clamp(-0.5, 0.5),
        x**2,
        2**x,
        1 / x,
        1 - x,
        x % 2,
        x.floor_divide(2).detach(),
    ),
    lambda x, i: (
        torch.isclose(x, x),
        torch.isfinite(x),
        x.isnan(),
        x.isinf(),
        torch.equal(x, x),
        torch.equal(x, x + 1),
        torch.equal(x, x * 1),
        torch.allclose(x, x + 1),
        x.any(),
        x.all(),
    ),
    lambda x, i: (
        i << 2,
        i >> 1,
        i & 1,
        i | 4,
        i ^ 1,
        ~i,
        i // 2,
        i.to(torch.int16) + 1,
        (i > 1) | (i < 1),
        (i > 1).__ior__(i < 1),
    ),
    lambda x, i: (
        torch.arange(5, device=x.device),
        torch.linspace(0, 1, 4, device=x.device),
        torch.eye(3, device=x.device),
        torch.full((2,), 3.0, device=x.device),
    ),
    lambda x, i: x.detach().clone().fill_diagonal_(1),
    lambda x, i: (torch._foreach_norm([x.detach(), x.detach() * 2]), torch._foreach_mul([x.detach()], 2.0)),
    lambda x, i: torch.linalg.vector_norm(x, dim=1),
    lambda x, i: x.detach().frexp(),
    lambda x, i: functional.layer_norm(x.detach()[:0, None], (8,)),
    lambda x, i: torch.searchsorted(i.sort()[0], i),
    lambda x, i: (x.t().contiguous(), x.t().to(torch.bfloat16), x.t().reshape(-1), x.expand(2, 6, 8).clone()),
    lambda x, i: x.detach().view(torch.int16)[:, 1::2].clone(),
    lambda x, i: torch.cdist(x, x + 1),
    lambda x, i: torch._utils._flatten_dense_tensors([x, x.t()]),
    lambda x, i: (x.median(), x.count_nonzero(), x.argmax(1), torch.histc(x.detach(), 4)),
    lambda x, i: (
        torch.nanmean(x),
        torch.max(x, x.flip(0)),
        torch.lerp(x, x.flip(0), 0.3),
        torch.addcdiv(x, x, x.abs() + 1),
        x.nan_to_num(),
    ),
    lambda x, i: torch.polar(x.detach().abs(), x.detach()) * 2,
    lambda x, i: torch.add(x.detach(), 1, out=x.new_empty(0)),
    lambda x, i: torch.masked_scatter(x, x > 0, x * 2),
    lambda x, i: (x[:0].sum(0), x[:, :0] @ x[:0], x[:0] @ x.t()),
]


def results(call, device):
    x = torch.randn(6, 8, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
    outputs = tree_leaves(call(x, torch.tensor([3, 0, 5, 3, 0], device=device)))
    if differentiable := [each for each in outputs if getattr(each, "requires_grad", False)]:
        outputs += torch.autograd.grad(sum(each.sum() + each.flatten()[:1].sum() for each in differentiable), x)
    return [each.cpu() if torch.is_tensor(each) else each for each in outputs]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: f"line{call.__code__.co_firstlineno}")
def test_values_and_gradients_are_the_cpus(call):
    torch.testing.assert_close(results(call, "npu"), results(call, "cpu"))


def observed_range(x, i):
    x, on = x.detach(), i.new_ones(1)
    least, most, scale, zero = x.new_full([1], torch.inf), x.new_full([1], -torch.inf), x.new_ones(1), on.int()
    return torch.fused_moving_avg_obs_fake_quant(x, on, on, least, most, scale, zero, 0.5, 0, 255, 0), least, most


# Their wrappers in torch_npu read what an earlier kernel of the same call computed.
READ_INNER_RESULTS = {
    "bincount": lambda x, i: (i.bincount(), i.bincount(x.detach()[0, :5], 9)),
    "equal": lambda x, i: (torch.equal(i, i + 0), torch.equal(i, i + 1)),
    "histc": lambda x, i: torch.histc(x.detach(), 4),
    "one_hot": lambda x, i: functional.one_hot(i.flip(0)[::2]),
    "repeat_interleave": lambda x, i: x[:3].t().repeat_interleave(i[::2], 1),
    "searchsorted": lambda x, i: torch.searchsorted(i, i, sorter=i.argsort(stable=True)),
    "fake_quant": observed_range,
}


@pytest.mark.parametrize("name", READ_INNER_RESULTS)
def test_results_do_not_depend_on_what_freed_memory_held(name):
    call = READ_INNER_RESULTS[name]
    for stale in (0, -5, 2**58):

        def after_freeing(x, i, stale=stale):
            torch._foreach_add([i.new_full((64,), stale) for _ in range(16)], 0)
            return call(x, i)

        torch.testing.assert_close(results(after_freeing, "npu"), results(call, "cpu"))


def test_dropout_in_place_draws_the_same_mask():
    def dropped(inplace):
        torch.manual_seed(2)
        return functional.dropout(torch.ones(64, device="npu"), 0.5, inplace=inplace)

    assert torch.equal(dropped(True), dropped(False))


def doubled():
    return (torch.arange(3.0, device="npu") * 2).tolist()


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.device("npu"),
        lambda: torch.autocast("npu"),
        lambda: torch.autocast("cpu"),
    ],
)
def test_the_programs_contexts_do_not_reach_the_models(context):
    x = torch.full((2, 3), 257.0, device="npu")  # bf16 cannot hold it.
    with context():
        assert doubled() == [0, 2, 4]
        assert (x @ torch.eye(3, device="npu")).tolist() == [[257] * 3] * 2
        assert torch.ops.npu.npu_swiglu(x[:, :2].contiguous()).tolist() == [[257**2]] * 2
        x.add_(0)


def test_a_dispatch_mode_sees_only_the_programs_operators():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    seen, x = [], torch.ones(2, device="npu")
    with Recorder():
        y = x + 1
    assert seen == [torch.ops.aten.add.Tensor]
    assert y.tolist() == [2, 2]


def test_a_gradient_scaler_skips_the_step_that_overflows():
    weight = torch.ones(1, device="npu", requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.npu.amp.GradScaler(init_scale=2.0**16)
    for _ in range(2):
        optimizer.zero_grad()
        scaler.scale(weight.half().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.item(), scaler.get_scale()) == (0, 2**15)


def test_the_runtime_answers_questions():
    properties = torch.npu.get_device_properties(0)
    assert (properties.total_memory, properties.vector_core_num) == (64 << 30, 48)
    assert (torch.ones(1).is_pinned(), torch.ones(1).pin_memory().is_pinned()) == (False, True)


def test_unsigned_integers_shift():
    x = torch.tensor([0x8001], dtype=torch.uint16).to("npu")
    assert ((x >> 1).item(), (x << 1).item()) == (0x4000, 2)


@pytest.mark.parametrize("norm", [torch.nn.LayerNorm, torch.nn.BatchNorm1d])
def test_norms_of_bf16_keep_their_statistics_in_fp32(norm):
    x, grad = torch.randn(2, 6, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    on_npu, exact = x.to("npu").requires_grad_(), x.float().requires_grad_()
    norm(8, device="npu", dtype=torch.bfloat16)(on_npu).backward(grad.to("npu"))
    norm(8)(exact).backward(grad.float())
    assert torch.equal(on_npu.grad.cpu(), exact.grad.bfloat16())


def test_other_threads_get_values():
    seen = []
    thread = threading.Thread(target=lambda: seen.append(doubled()))
    thread.start()
    thread.join(30)
    assert seen == [[0, 2, 4]]


@pytest.mark.parametrize(
    "draw",
    [
        torch.randn_like,
        torch.rand_like,
        torch.bernoulli,
        lambda x: functional.dropout(x, 0.5),
        lambda x: torch.randperm(64, device="npu"),
        lambda x: torch.randint(99, (64,), device="npu"),
        lambda x: torch.multinomial(x, 32),
        lambda x: x.clone().exponential_(),
        lambda x: functional.scaled_dot_product_attention(*[x.view(1, 1, 8, 8)] * 3, dropout_p=0.5),
    ],
)
def test_random_values_follow_the_npus_generator_alone(draw):
    x, state, cpu_state = torch.full((64,), 0.5, device="npu"), torch.npu.get_rng_state(), torch.get_rng_state()
    first, second = draw(x), draw(x)
    assert torch.equal(torch.get_rng_state(), cpu_state)
    torch.rand(1)
    torch.npu.set_rng_state(state)
    assert torch.equal(draw(x), first)
    assert not torch.equal(first, second)


def test_backward_drops_what_forward_dropped():
    x = torch.ones(1, 1, 8, 8, device="npu", requires_grad=True)
    y = functional.dropout(x, 0.5)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)

    # With the identity for values, the output is the matrix of kept weights.
    values = torch.eye(8, device="npu").view_as(x).requires_grad_()
    weights = functional.scaled_dot_product_attention(x, x, values, dropout_p=0.5)
    assert set(weights.flatten().tolist()) == {0, 0.25}
    assert torch.equal(torch.autograd.grad(weights.sum(), values)[0][..., 0], weights.sum(-2))
