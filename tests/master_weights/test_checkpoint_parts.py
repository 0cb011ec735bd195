"""The pieces that read and write the optimizer's checkpoints, on buffers that are only described."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from mindspeed_npu.master_weights.moments import CompressedMoment
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.optimizer import (
    failed_reads,
    gathered,
    guards,
    intake,
    loading,
    replicated,
    update,
)
from mindspeed_npu.megatron.optimizer.distributed import AdaptedDistributed
from mindspeed_npu.megatron.optimizer.foreign import halves
from mindspeed_npu.megatron.optimizer.masters import Masters
from mindspeed_npu.megatron.patches import repairs
from mindspeed_npu.megatron.versions import form_by_bucket, fsdp_flag

KEYS, DTYPES = ("param", "exp_avg", "exp_avg_sq"), (torch.bfloat16, torch.float32)
MARK = "mindspeed_npu_parameter_order"


def group(rank=0, size=1):
    return SimpleNamespace(rank=lambda: rank, size=lambda: size)


def buffer_of(*buckets, world_size=1):
    """Each bucket is padded to eight elements. The weights count from 1, as they lie in a gathered state."""
    made, places, count = [], {}, 0
    for index, sizes in enumerate(buckets):
        params, start = torch.arange(count + 1, count + 1 + sum(sizes)).bfloat16().split(sizes), 8 * index
        made.append(SimpleNamespace(offset=start, numel_unpadded=sum(sizes), params_list=params))
        for param in params:
            param.requires_grad_().reordered_by = "flag"
            places[param], start, count = (start, start + len(param), index), start + len(param), count + len(param)
    sizes = {"numel": 8 * len(buckets), "numel_unpadded": count, "data_parallel_group": group(0, world_size)}
    return SimpleNamespace(buckets=made, param_index_map=places, param_dtype=DTYPES[0], grad_dtype=DTYPES[1], **sizes)


def state_of(buffer, **changes):
    tensors = dict.fromkeys(KEYS, torch.arange(1.0, 1 + buffer.numel_unpadded))
    return {0: {DTYPES: {**tensors, "numel_unpadded": buffer.numel_unpadded, **changes}}, "buckets_coalesced": True}


def optimizer_over(buffer, rank=0):
    ranges = [
        {"param_map": {param: {"param": SimpleNamespace(start=1, end=len(param))} for param in bucket.params_list}}
        for bucket in buffer.buckets
    ]
    return SimpleNamespace(
        buffers=[buffer],
        gbuf_ranges=[{DTYPES: ranges}],
        model_chunks=[SimpleNamespace(parameters=lambda: buffer.param_index_map)],
        data_parallel_group=group(rank, 2),
        config=SimpleNamespace(bf16=True),
        is_stub_optimizer=False,
        optimizer=SimpleNamespace(param_groups=[]),
        ddp_config=SimpleNamespace(bucket_size=None, **{fsdp_flag(): False}),
    )


@pytest.fixture
def agreements(monkeypatch):
    """Stands in for the other rank of the group, whose cause of refusal is the last of `theirs`."""
    calls = SimpleNamespace(groups=[], theirs=[None])

    def all_gather_object(found, cause, group=None):
        assert len(found) == 2
        calls.groups.append(group)
        found[:] = cause, calls.theirs[-1]

    monkeypatch.setattr(dist, "all_gather_object", all_gather_object)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    return calls


BUFFER = buffer_of([2, 3], [3], [2, 2])
WRONG = torch.arange(1.0, 13).index_fill(0, torch.tensor(11), 0)


def in_form(form, masters):
    if form == "dp_zero_gather_scatter":
        state = state_of(BUFFER, param=masters)
    else:
        shards = iter(masters.split([2, 3, 3, 2, 2]))
        padding = {"padding": True}
        buckets = [
            [padding, *({"padding": False, "param": next(shards)[1:]} for _ in b.params_list)] for b in BUFFER.buckets
        ]
        state = {0: {DTYPES: buckets}}
    return {"optimizer": {"param_groups": []}, "param_state_sharding_type": form, "param_state": state}


@pytest.mark.parametrize("form", ["dp_zero_gather_scatter", form_by_bucket()])
@pytest.mark.parametrize("chained", [False, True])
def test_an_unmarked_state_is_judged_to_its_last_master_and_every_replica_learns_of_it(agreements, form, chained):
    member, load = optimizer_over(BUFFER), mock.Mock()
    chain = SimpleNamespace(chained_optimizers=[SimpleNamespace(is_stub_optimizer=True, load_state_dict=bool), member])
    member.load_state_dict = load

    def attempt(masters):
        if chained:
            guards.loading_chain(load)(chain, {1: in_form(form, masters), 0: None})
        else:
            guards.loading(load)(member, in_form(form, masters))

    attempt(torch.arange(1.0, 13))
    assert agreements.groups == [member.data_parallel_group]
    with pytest.raises(ValueError, match="not this model's weights"):
        attempt(WRONG)
    agreements.theirs.append("their cause")
    with pytest.raises(ValueError, match="their cause"):
        attempt(torch.arange(1.0, 13))
    assert load.call_count == 1


@pytest.mark.parametrize("legacy", [False, True])
def test_only_the_first_rank_judges_a_gathered_state(agreements, legacy):
    state, load = state_of(BUFFER, param=list(WRONG.split([5, 3, 4])) if legacy else WRONG), mock.Mock()
    with pytest.raises(ValueError, match="not this model's weights"):
        guards.loading_gathered(load)(optimizer_over(BUFFER), state, update_legacy_format=legacy)
    guards.loading_gathered(load)(second := optimizer_over(BUFFER, rank=1), state, update_legacy_format=legacy)
    load.assert_called_once_with(second, state, update_legacy_format=legacy)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_chains_file_is_read_once_as_data_and_judged_before_any_member_loads(agreements, rank):
    member = optimizer_over(BUFFER, rank)
    member.load_parameter_state_from_dp_zero = mock.Mock()
    chain, load = SimpleNamespace(chained_optimizers=[None, member, member]), guards.loading_chain_file(None)
    with mock.patch.object(torch, "load", return_value=[None, state_of(BUFFER), state_of(BUFFER)]) as read:
        load(chain, "file")
        assert read.mock_calls == [mock.call("file", map_location="cpu", weights_only=True)] * (1 - rank)
        read.return_value[-1] = state_of(BUFFER, param=WRONG)
        agreements.theirs.append("not this model's weights" if rank else None)
        with pytest.raises(ValueError, match="not this model's weights"):
            load(chain, "file")
    assert member.load_parameter_state_from_dp_zero.call_count == 2


def test_the_mark_of_a_named_state_stays_with_the_loader_and_a_rank_without_a_state_gets_none():
    member = optimizer_over(BUFFER)
    saved = guards.sharding(lambda member, *_: guards.saving(lambda _: {})(member))(member)
    assert saved[MARK].unwrap() == {"version": 2, "flags": ["flag"]}
    assert guards.saving_gathered(lambda _: None)(member) is None


def test_a_reshardable_state_is_cut_at_offsets_without_padding():
    before = dict(BUFFER.param_index_map)
    during = repairs.sharding_unpadded(lambda _: list(BUFFER.param_index_map.values()))(optimizer_over(BUFFER))
    assert during == [(0, 2, 0), (2, 5, 0), (5, 8, 1), (8, 10, 2), (10, 12, 2)]
    assert BUFFER.param_index_map == before


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({**state_of(BUFFER), 1: {}}, "2 buffers"),
        ({0: {torch.float32: {}}}, "was saved for"),
        (state_of(BUFFER, numel_unpadded=13), "numel_unpadded 13"),
        *((state_of(BUFFER, **{key: bad}), f"^{key} of buffer 0") for key in KEYS for bad in (None, torch.ones(13))),
    ],
)
def test_each_flaw_of_a_gathered_state_is_named(state, cause):
    with pytest.raises(ValueError, match=cause):
        gathered.checked_tensors(state, [BUFFER], False)


def test_a_gathered_state_is_assembled_on_the_host_in_fp32_under_any_defaults():
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"):
            shards = gathered._zero_shards(2)
            masters, weight = Masters(), torch.ones(2, dtype=torch.bfloat16, device="cpu")
            masters.add_unaliased(weight, lambda: weight)
            tensors = [*shards.values(), masters.read(weight) - 1]
    finally:
        torch.set_default_dtype(torch.float32)
    assert [(tensor.dtype, tensor.tolist()) for tensor in tensors] == 4 * [(torch.float32, [0, 0])]


@pytest.mark.parametrize(
    ("residuals", "cause"), [([], "0 entries for 1 buffers"), ([None], "16-bit"), ([torch.ones(25).half()], "split")]
)
def test_mindspeeds_residuals_must_be_one_of_the_buffers_size_each(residuals, cause):
    with pytest.raises(ValueError, match=cause):
        intake.own_gathered(optimizer_over(BUFFER), {**state_of(BUFFER), "shard_main_param_res": residuals})


def test_zeros_a_lone_value_and_an_fp16_parameter_are_never_split():
    split = torch.tensor([0, 0, 1, 1], dtype=torch.bfloat16).view(torch.float32)
    assert halves.is_split([(torch.ones(2).bfloat16(), split)])
    assert not halves.is_split([(torch.ones(2).bfloat16().view(torch.float16), split)])
    for master in (torch.zeros(2), torch.ones(1)):
        assert not halves.is_split([(master.bfloat16(), master)])


@pytest.mark.parametrize("lr", [0, 1e-6, 3e-5, 1e-4, 1e-3, 0.0016])
def test_masters_after_one_step_do_not_look_like_split_memory(lr):
    weights = 0.02 * torch.randn(2**14, generator=torch.Generator().manual_seed(0))
    for start in (weights.bfloat16(), torch.ones(2**14), torch.zeros(2**14)):
        assert not halves.looks_split(start.float() + lr * weights.flip(0).sign())
    assert halves.looks_split(weights.bfloat16().view(torch.float32))


@pytest.mark.parametrize(("second", "units"), [([0.0, 2.0], [0, 0]), ([-0.5, 0.0, 0.5], [0, 0, 1])])
def test_ties_are_restored_only_where_a_negative_moment_shows_that_they_were_marked(second, units):
    master, state = torch.zeros(len(second)), {"exp_avg_sq": torch.tensor(second)}
    halves.restore_ties([master], [state])
    assert (master.view(torch.int32).tolist(), state["exp_avg_sq"].tolist()) == (units, list(map(abs, second)))


@pytest.mark.parametrize("name", ["wd_mult", "lr_mult"])
def test_a_groups_multipliers_are_demanded_under_either_name_if_the_optimizer_has_them(name):
    inner = torch.optim.SGD([torch.ones(1)])

    def check(**fields):
        return replicated._checked({"state": {}, "param_groups": [{"params": [0], **fields}]}, inner)

    check()
    inner.param_groups[0][name] = 1
    for spelling in (name, f"pre_{name}"):
        check(**{spelling: 1})
    with pytest.raises(ValueError, match=name):
        check()


def test_a_failed_load_is_undone_in_reverse_on_every_rank_and_names_the_first_cause(agreements):
    def attempt(error=None):
        with loading.all_or_nothing() as load, loading.all_or_nothing() as inner:
            for stage in ("undo", "commit", "finish"):
                getattr(inner, stage).extend(
                    lambda number=number, stage=stage: done.append((stage, number)) for number in (1, 2)
                )
            assert load is inner
            if error:
                raise error

    done = []
    attempt()
    assert done == [("commit", 1), ("commit", 2), ("finish", 1), ("finish", 2)]
    done, error = [], KeyError("ours")
    agreements.theirs.append("theirs")
    with pytest.raises(ValueError, match=r"rank 1 met theirs$"):
        attempt()
    with pytest.raises(ValueError, match=r"rank 0 met KeyError: 'ours'$") as refusal:
        attempt(error)
    assert (done, refusal.value.__cause__) == (2 * [("undo", 2), ("undo", 1)], error)


def test_a_failed_load_restores_the_loss_scale(agreements):
    optimizer = AdaptedDistributed.__new__(AdaptedDistributed)
    vars(optimizer).update(optimizer=torch.optim.SGD([torch.ones(1)]), grad_scaler=SimpleNamespace(scale=1))
    agreements.theirs.append("theirs")
    with pytest.raises(ValueError, match="theirs"), optimizer._loading():
        optimizer.grad_scaler.scale = 2
    assert optimizer.grad_scaler.scale == 1


@pytest.mark.parametrize(
    ("gloo", "disabled", "device"), [("gloo", False, "cpu"), ("gloo", True, "meta"), (None, False, "meta")]
)
def test_a_checkpoint_travels_over_gloo_if_it_may_and_else_through_the_device_in_slices(gloo, disabled, device):
    optimizer, buffers = (
        AdaptedDistributed.__new__(AdaptedDistributed),
        [SimpleNamespace(grad_data=torch.ones(1, device="meta"))],
    )
    vars(optimizer).update(data_parallel_group_gloo=gloo, data_parallel_group="device", buffers=buffers)
    optimizer._options = Options(disable_gloo_group=disabled, hccl_slice_size=7)
    expected = "gloo" if device == "cpu" else "device", torch.device(device), 7
    assert optimizer._channel(optimizer._has_gloo()) == expected
    with (
        mock.patch("megatron.core.optimizer.DistributedOptimizer.get_parameter_state_dp_zero", lambda _, *given: given),
        mock.patch.object(gathered, "gather") as gather,
    ):
        states = [optimizer.get_parameter_state_dp_zero(*given) for given in ((), (True, True, True), (False,))]
    over_gloo, sliced = device == "cpu", mock.call(optimizer, (False, True, False), ("device", torch.device("meta"), 7))
    assert states == [(over_gloo, not over_gloo, False), (over_gloo, True, True), (False, True, False)]
    assert gather.mock_calls == [sliced] * (2 - over_gloo)


def test_a_failed_read_restores_the_weights_that_hold_masters_and_no_others():
    def read(strategy, entries):
        for tensor in (protected, other):
            tensor.data.zero_()
        raise KeyboardInterrupt

    protected, other = torch.ones(2, requires_grad=True), torch.ones(2)
    failed_reads.protect([protected])
    with pytest.raises(KeyboardInterrupt):
        failed_reads.restoring_weights(read)(
            None, {"a": [SimpleNamespace(data=each) for each in (protected, other, 1)]}
        )
    assert (protected.tolist(), other.tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize("compressed", [False, True])
def test_a_strided_parameter_and_moments_from_a_stock_step_are_stepped_in_pieces_to_the_same_bits(compressed):
    def stepped(second_step):
        idle, param = torch.ones(1), torch.linspace(-1, 1, 6).view(2, 3).T
        adam, param.grad = torch.optim.AdamW([idle, param]), param * 3
        adam.step()
        second_step(adam)
        return param, adam.state[param]

    (param, state), (expected, _) = (
        stepped(lambda adam: update.step_in_pieces(adam, compressed, {}, False)),
        stepped(torch.optim.AdamW.step),
    )
    assert (torch.equal(param, expected), state["step"]) == (True, 2)
    assert isinstance(state["exp_avg"], CompressedMoment) if compressed else state["exp_avg"].is_contiguous()


def test_adams_step_count_starts_on_the_host():
    param = torch.ones(1)
    ours, repaired = torch.optim.Adam([param]), torch.optim.Adam([param])
    with torch.device("meta"):
        update.started_state(ours, param, False, 0)
        repairs._start_state(repaired, param)
    for adam in (ours, repaired):
        assert {name: each.item() for name, each in adam.state[param].items()} == {
            "step": 0,
            "exp_avg": 0,
            "exp_avg_sq": 0,
        }


def test_the_repairs_of_torchs_adam_leave_any_other_optimizer_alone():
    other = SimpleNamespace(optimizer=None)
    for repair, arguments in (
        (repairs.counting_steps, ()),
        (repairs.saving_optimizer, ()),
        (repairs.reading_param_state, ("param",)),
    ):
        assert repair(lambda *given: given)(other, *arguments) == (other, *arguments)
    for repair, arguments in ((repairs.loading_optimizer, ({},)), (repairs.writing_param_state, ("param", {}))):
        repair(original := mock.Mock())(other, *arguments)
        original.assert_called_once_with(other, *arguments)


def test_a_rank_without_parameters_counts_its_steps_and_saves_them():
    adam = torch.optim.Adam([{"params": []}])
    optimizer = SimpleNamespace(optimizer=adam, param_groups=adam.param_groups, get_parameters=list)
    save = repairs.saving_optimizer(
        lambda optimizer: [state["step"].item() for state in optimizer.optimizer.state.values()]
    )
    for steps in range(3):
        with torch.device("meta"):
            assert (save(optimizer), adam.state) == ([steps], {})
        assert repairs.counting_steps(lambda _: "taken")(optimizer) == "taken"
