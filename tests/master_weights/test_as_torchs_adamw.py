"""`MasterAdamW` under torch's own wrappers, and with the parameters and options that the gate's machine leaves out."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as dsd
from torch.optim import AdamW, lr_scheduler, swa_utils

import mindspeed_npu
import mindspeed_ref
from conformance.contracts.master_weights.test_beside_adamw import SETUPS, tour
from conformance.run.settings import Settings
from conformance.run.subject import Subject
from tests.released import write
from tests.released.keys import FOLDER

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")
MIXED = (torch.bfloat16, torch.float32, torch.float16)


@pytest.fixture(params=["npu", "compressed", "ref"])
def make(request):
    package = mindspeed_ref if request.param == "ref" else mindspeed_npu
    return lambda *args, **options: package.MasterAdamW(*args, compress_state=request.param == "compressed", **options)


def model_of(dtypes=MIXED, seed=0, size=37):
    generator = torch.Generator().manual_seed(seed)
    values = [torch.randn(size, generator=generator).bfloat16().to(dtype) for dtype in dtypes]
    return torch.nn.ParameterList(values)


def train(model, optimizer, *steps):
    for step in steps:
        for param, grad in zip(model, model_of([p.dtype for p in model], step + 1, len(model[0])), strict=True):
            param.grad = grad.detach() * (1 + 1j if param.is_complex() else 1)
        optimizer.step()
        optimizer.zero_grad()
    return masters(model, optimizer)


def masters(model, optimizer):
    return [getattr(optimizer, "master", torch.clone)(param).detach() for param in model]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("setup", SETUPS)
def test_the_reference_passes_the_tour(setup):
    tour(Subject(Settings(), seed=1), mindspeed_ref, SETUPS[setup])


def test_the_options_and_their_defaults_are_adamws(make):
    assert make(model_of().parameters()).defaults == AdamW(model_of().parameters()).defaults


@pytest.mark.filterwarnings("ignore:.*duplicate parameters")
@pytest.mark.parametrize("group", [{}, {"amsgrad": True}, {"decoupled_weight_decay": False}, {"lr": -0.1}])
def test_any_dtype_and_a_parameter_listed_twice(make, group):
    dtypes = (*MIXED, torch.float64, torch.complex64)
    model, twin = model_of(dtypes), model_of([torch.promote_types(dtype, torch.float32) for dtype in dtypes])
    settings = {"betas": (torch.tensor(0.5), torch.tensor(0.25)), "fused": False}
    optimizer = make([{"params": [*model, model[0]], **group}], torch.tensor([0.125]), **settings)
    # On torch 2.7, AdamW's rate can have no axis.
    stock = AdamW([{"params": [*twin, twin[0]], **group}], torch.tensor(0.125), **settings)
    train(model, optimizer, 0), train(twin, stock, 0)
    for each in (optimizer, stock):
        each.load_state_dict(each.state_dict())
    torch.testing.assert_close(train(model, optimizer, 1, 2), train(twin, stock, 1, 2), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("compress_state", [False, True])
def test_fp32_parameters_get_torchs_bits_in_every_piece(compress_state):
    model, twin = (model_of([torch.float32], size=2**17 + 5) for _ in range(2))
    optimizer = mindspeed_npu.MasterAdamW(model.parameters(), amsgrad=True, compress_state=compress_state)
    assert_same(train(model, optimizer, 0, 1), train(twin, AdamW(twin.parameters(), amsgrad=True), 0, 1))


def test_a_step_can_be_differentiated(make):
    def slopes(cls):
        start, lr = model_of([torch.float64])[0], torch.tensor(0.1, dtype=torch.float64, requires_grad=True)
        param = start.clone()
        param.retain_grad()
        optimizer = cls([param], lr=lr, betas=(0.5, 0.75), eps=0.5, differentiable=True)
        for power in (2, 3):
            param.grad = start**power
            optimizer.step()
        return torch.autograd.grad(param.square().sum(), (start, lr))

    # torch computes these bias corrections in fp32.
    torch.testing.assert_close(slopes(make), slopes(AdamW), rtol=1e-4, atol=1e-5)
    with pytest.raises(ValueError, match="differentiable"):
        train(model := model_of(), make(model.parameters(), differentiable=True), 0)


@pytest.mark.parametrize(("dtype", "fused"), [(torch.float32, None), (torch.bfloat16, True), (torch.float16, None)])
def test_a_scaler_unscales_and_skips(make, dtype, fused):
    model, twin, scaler = model_of([dtype]), model_of([dtype]), torch.amp.GradScaler("cpu", init_scale=64.0)
    optimizer = make(model.parameters(), eps=1.0, fused=fused)
    for step, factor in ((0, 1.0), (9, torch.inf), (1, 1.0)):
        scaler.scale((model[0] * model_of([dtype], step + 1)[0] * factor).float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert_same(masters(model, optimizer), train(twin, make(twin.parameters(), eps=1.0), 0, 1))


SCHEDULERS = {
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5, anneal_strategy="linear"),
    "cyclic": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 2),
    "averaging": lambda optimizer: swa_utils.SWALR(optimizer, 0.05, 3),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_schedule_runs_to_its_end_and_past_a_pickle(make, name):
    def run(cls, model):
        scheduler = SCHEDULERS[name](optimizer := cls(model.parameters()))
        for step in range(5):
            train(model, optimizer, step)
            scheduler.step()
        return train(*pickle.loads(pickle.dumps((model, optimizer))), 5)

    torch.testing.assert_close(run(make, model_of()), run(AdamW, model_of([torch.float32] * 3)))


@pytest.mark.parametrize("options", [{}, {"flatten_optimizer_state_dict": True}, {"full_state_dict": True}])
def test_a_run_resumes_by_name(make, tmp_path, options):
    options, (model, resumed) = dsd.StateDictOptions(**options), (model_of(), model_of(seed=7))
    optimizer, new = (make(each.named_parameters(), amsgrad=True) for each in (model, resumed))
    train(model, optimizer, 0, 1)
    dcp.save(dsd.get_optimizer_state_dict(model, optimizer, options=options), checkpoint_id=tmp_path)
    dcp.load(saved := dsd.get_optimizer_state_dict(resumed, new, options=options), checkpoint_id=tmp_path)
    dsd.set_optimizer_state_dict(resumed, new, saved, options=options)
    assert_same(train(resumed, new, 2), train(model, optimizer, 2))


def test_the_state_that_torch_allocates_does_not_undo_training(make):
    optimizer = make((model := model_of()).parameters(), lr=0.1)
    blank = dsd.get_optimizer_state_dict(model, optimizer)
    train(model, optimizer, 0)
    trained = copy.deepcopy([*model])
    dsd.set_optimizer_state_dict(model, optimizer, blank)
    assert_same([*model], trained)


@pytest.mark.parametrize("dtypes", [MIXED, [torch.float32] * 3])
def test_masters_that_went_through_adamw_are_stale(make, dtypes):
    model, twin = model_of(), model_of(dtypes)
    optimizer, stock = make(model.parameters(), lr=0.1), AdamW(twin.parameters())
    train(model, optimizer, 0)
    stock.load_state_dict(optimizer.state_dict())
    train(twin, stock, 1)
    model.load_state_dict(twin.state_dict())
    weights = copy.deepcopy([*model])
    optimizer.load_state_dict(stock.state_dict())
    assert_same(masters(model, optimizer), [weight.float() for weight in weights])


@pytest.mark.parametrize("form", ["whole", "by name", "flat"])
# The groups of this torch's AdamW, of an older one's, and of another library's.
@pytest.mark.parametrize("absent", [(), ("decoupled_weight_decay",), ("decoupled_weight_decay", "differentiable")])
def test_adamws_distributed_checkpoint_leaves_the_loaded_weights(make, tmp_path, form, absent):
    options = dsd.StateDictOptions(flatten_optimizer_state_dict=form == "flat")

    def parts(model, optimizer):
        saved = optimizer if form == "whole" else dsd.get_optimizer_state_dict(model, optimizer, options=options)
        return {"model": model, "optimizer": saved}

    source, model, twin = model_of(), model_of(seed=7), model_of()
    train(source, stock := AdamW(source.parameters(), lr=0.1), 0, 1)
    for name in absent:
        del stock.param_groups[0][name]
    dcp.save(parts(source, stock), checkpoint_id=tmp_path)
    train(model, optimizer := make(model.parameters()), 9)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(target := parts(model, optimizer), checkpoint_id=tmp_path, planner=planner)
    if form != "whole":
        dsd.set_optimizer_state_dict(model, optimizer, target["optimizer"], options=options)
    twin.load_state_dict(source.state_dict())
    (direct := make(twin.parameters())).load_state_dict(stock.state_dict())
    assert_same(train(model, optimizer, 2), train(twin, direct, 2))


@pytest.mark.parametrize("form", ["whole", "by name"])
@pytest.mark.parametrize("other", [None, torch.optim.RMSprop, torch.optim.Adamax])
def test_so_does_a_folder_that_lacks_moments(make, tmp_path, form, other):
    def parts(model, optimizer):
        named = dsd.get_optimizer_state_dict(model, optimizer) if form != "whole" else optimizer.state_dict()
        return {"model": model.state_dict(), "optimizer": named}

    source, model = model_of(), model_of(seed=7)
    train(source, stock := (other or AdamW)(source.parameters(), lr=0.1), 0, 1)
    saved = parts(source, stock)
    dcp.save(
        {"model": saved["model"], "optimizer": {"state": saved["optimizer"]["state"] if other else {}}},
        checkpoint_id=tmp_path,
    )
    train(model, optimizer := make(model.parameters()), 8, 9)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(target := parts(model, optimizer), checkpoint_id=tmp_path, planner=planner)
    load = optimizer.load_state_dict if form == "whole" else partial(dsd.set_optimizer_state_dict, model, optimizer)
    load(target["optimizer"])
    assert_same(masters(model, optimizer), [param.detach().float() for param in source.parameters()])


@pytest.mark.parametrize("steps", [False, True])
def test_a_snapshot_rolls_the_weights_back(make, steps):
    train(model := model_of(), optimizer := make(model.parameters()), 0, 1)
    before, saved = masters(model, optimizer), optimizer.state_dict()
    if steps:
        train(model, optimizer, 2)
        saved["param_groups"] = list(saved["param_groups"])
    model.load_state_dict(model_of(seed=7).state_dict())
    optimizer.load_state_dict(saved)
    assert_same(masters(model, optimizer), before)


def test_moments_that_were_edited_in_place_keep_their_masters(make):
    optimizer = make((model := model_of()).parameters())
    train(model, optimizer, 0, 1)
    before, saved = masters(model, optimizer), optimizer.state_dict()
    for entry in saved["state"].values():
        torch._foreach_mul_([entry["exp_avg"], entry["exp_avg_sq"]], 0.5)
    optimizer.load_state_dict(saved)
    assert_same(masters(model, optimizer), before)


def test_a_lazy_module_may_stay_unused(make):
    def run(cls, model):
        optimizer = cls([*model, *torch.nn.LazyLinear(3).parameters()])
        train(model, optimizer, 0)
        optimizer.load_state_dict(saved := optimizer.state_dict())
        assert saved["state"].keys() == {0, 1, 2}
        return train(model, optimizer, 1)

    torch.testing.assert_close(run(make, model_of()), run(AdamW, model_of([torch.float32] * 3)))


def test_the_references_step_may_be_compiled():
    model, twin = (model_of([torch.float32] * 3) for _ in range(2))
    optimizer = mindspeed_ref.MasterAdamW(model.parameters())
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    with torch.compiler.set_stance("default"):
        compiled = train(model, optimizer, 0, 1)
    assert_same(compiled, train(twin, mindspeed_ref.MasterAdamW(twin.parameters()), 0, 1))


def test_what_a_user_keeps_in_the_state_is_kept(make):
    optimizer = make((model := model_of()).parameters())
    optimizer.state["tokens"], optimizer.state[model[0]]["mask"] = 7, torch.ones(3)
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, 0)
    optimizer.load_state_dict(optimizer.state_dict())
    assert (optimizer.state["tokens"], optimizer.state[model[0]]["mask"].tolist()) == (7, [1, 1, 1])


def test_a_parameter_may_grow_with_its_moments(make):
    def run(cls, model):
        train(model, optimizer := cls(model.parameters()), 0)
        for param, plain in zip(model, optimizer.state_dict()["state"].values(), strict=True):
            param.data = torch.ones(74, dtype=param.dtype)
            optimizer.state[param].update({name: plain[name].repeat(2) for name in ("exp_avg", "exp_avg_sq")})
        return train(model, optimizer, 1)

    torch.testing.assert_close(run(make, model_of()), run(AdamW, model_of([torch.float32] * 3)))


def test_a_load_that_runs_out_of_memory_changes_nothing(make):
    class TooLarge(torch.Tensor):
        def to(self, *args, **kwargs):
            raise torch.OutOfMemoryError

    model, other = model_of(), model_of(seed=1)
    optimizer, source = make(model.parameters()), make(other.parameters(), lr=0.5)
    train(model, optimizer, 0), train(other, source, 1, 2)
    saved, twin = source.state_dict(), copy.deepcopy((model, optimizer))
    saved["state"][2]["exp_avg"] = saved["state"][2]["exp_avg"].as_subclass(TooLarge)
    with pytest.raises(torch.OutOfMemoryError):
        optimizer.load_state_dict(saved)
    assert_same(train(model, optimizer, 3), train(*twin, 3))


@pytest.mark.parametrize("package", [mindspeed_npu, mindspeed_ref])
def test_the_first_releases_state_comes_back_from_a_distributed_checkpoint(package, tmp_path):
    saved = torch.load(FOLDER / "master-adamw-plain.pt", weights_only=True)
    dcp.save({"optimizer": saved}, checkpoint_id=tmp_path)
    optimizer, _ = write.master_adamw(package, False)
    dcp.load({"optimizer": optimizer}, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    assert_same({i: {**e, "step": int(e["step"])} for i, e in optimizer.state_dict()["state"].items()}, saved["state"])
    assert optimizer.param_groups[0]["lr"] == saved["param_groups"][0]["lr"]
