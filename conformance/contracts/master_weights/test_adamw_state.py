"""What `MasterAdamW` promises as a torch optimizer, and what it saves."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

import mindspeed_ref
from conformance import tolerances
from conformance.compare import assert_identical, assert_same_error, assert_saving
from conformance.contract import contract
from conformance.contracts.master_weights.adamw_checkpoints import through_a_file
from conformance.contracts.master_weights.memory import held_bytes, metered
from conformance.strategies import Fill

NAMES = ("master-weights", "MasterAdamW")
SHAPES = ((33, 7), (0,), (), (2051,))


class Trainer:
    def __init__(self, subject, package=None, shapes=SHAPES, seed=0, **settings):
        self.subject = subject
        self.params = [subject.place(Fill(seed).make(shape, torch.bfloat16)).requires_grad_() for shape in shapes]
        self.optimizer = (package or subject.impl).MasterAdamW(self.params, **settings)

    def train(self, *batches, scale=1.0):
        for batch in batches:
            for param in self.params:
                param.grad = self.subject.place(Fill(100 + batch, scale).make(param.shape, torch.bfloat16))
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def values(self):
        masters = [self.optimizer.master(param) for param in self.params]
        return [tensor.detach().to("cpu", copy=True) for tensor in (*masters, *self.params)]


def assert_all_identical(what, actual, expected):
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        assert_identical(f"{what}, tensor {index}", *pair)


@contract(*NAMES, portable=True)
@pytest.mark.parametrize("saved_compressed", [False, True])
def test_a_run_resumes_bit_for_bit_by_way_of_the_reference(subject, saved_compressed):
    first = Trainer(subject, lr=0.01, betas=(0.8, 0.9), compress_state=saved_compressed).train(0, 1)
    saved = through_a_file(first.optimizer.state_dict())
    assert {leaf.dtype for leaf in tree_leaves(saved) if torch.is_tensor(leaf) and leaf.dim()} == {torch.float32}

    reference = Trainer(subject, mindspeed_ref, seed=1)
    reference.optimizer.load_state_dict(saved)
    assert_all_identical("the reference after loading", reference.values(), first.values())
    resumed = Trainer(subject, seed=2, compress_state=not saved_compressed).train(9)
    resumed.optimizer.load_state_dict(through_a_file(reference.optimizer.state_dict()))
    # Loading the model afterwards must not disturb the masters.
    with torch.no_grad():
        for param, weight in zip(resumed.params, first.params, strict=True):
            param.copy_(weight)
    assert_all_identical("after resuming", resumed.train(5, 6).values(), first.train(5, 6).values())


@contract(*NAMES, depth="default")
@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")
def test_a_run_resumes_through_torch_distributed_checkpoint(subject, tmp_path):
    """Its loader fills in place what a new optimizer's `state_dict` gives."""
    import torch.distributed.checkpoint as dcp

    first, resumed = Trainer(subject, lr=0.01).train(0, 1), Trainer(subject, seed=1).train(9)
    dcp.save({"optimizer": first.optimizer}, checkpoint_id=tmp_path, no_dist=True)
    dcp.load({"optimizer": resumed.optimizer}, checkpoint_id=tmp_path, no_dist=True)
    assert_all_identical("after resuming", resumed.train(5).values(), first.train(5).values())


@contract(*NAMES, ours=True, portable=True)
@pytest.mark.parametrize("value", [0.0, -0.0, 3.0, float("inf")])
def test_a_write_to_a_parameter_takes_effect_without_reloading(subject, value):
    for package in (subject.impl, mindspeed_ref):
        trainer = Trainer(subject, package).train(0)
        param, before = trainer.params[-1], trainer.optimizer.master(trainer.params[-1])
        param.data[:1000] = value
        written = param.detach().clone()
        trainer.optimizer.param_groups[0]["lr"] = 0.0
        master = trainer.train(1).optimizer.master(param).cpu()
        # Adding an update of zero may change the sign of a zero.
        assert torch.equal(param.detach().cpu(), written.cpu())
        assert_identical("rounded master", master.bfloat16(), param)
        assert_identical("masters that were not written", master[1000:], before[1000:])


@contract(*NAMES, ours=True)
def test_a_step_invalidates_graphs_that_saved_the_old_weights(subject):
    trainer = Trainer(subject)
    loss = trainer.params[0].square().sum()
    trainer.train(0)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@contract(*NAMES, "split_master", "merge_master", ours=True, devices=["cpu"], depth="default")
def test_a_caller_may_be_compiled(subject):
    def step_and_split(trainer):
        trainer.optimizer.step()
        return subject.impl.merge_master(*subject.impl.split_master(trainer.optimizer.master(trainer.params[0])))

    trainer, twin = (Trainer(subject, shapes=[(50,)]) for _ in range(2))
    trainer.params[0].grad = twin.params[0].grad = torch.ones_like(twin.params[0])
    # An earlier contract's `enable()` may have turned compilation off.
    with torch.compiler.set_stance("default"):
        master = torch.compile(step_and_split, backend="eager")(trainer)
    assert_identical("master", master, step_and_split(twin))


LARGE_SHAPES = ((512, 320), (40_000,))
MOMENT_BYTES = 2 * torch.float32.itemsize * sum(torch.Size(shape).numel() for shape in LARGE_SHAPES)


def held_between_steps(subject, build=Trainer, **settings):
    # The moments drift by many binades after the codec's last scheduled look at them.
    return held_bytes(
        subject, lambda: build(subject, shapes=LARGE_SHAPES, **settings).train(0, 1, 2).train(3, 4, scale=64.0)
    )


def stock_trainer(subject, shapes):
    trainer = Trainer(subject, shapes=shapes)
    trainer.optimizer = torch.optim.AdamW([param.detach().float() for param in trainer.params])
    for master in trainer.optimizer.param_groups[0]["params"]:
        master.grad = torch.ones_like(master)
    trainer.optimizer.step()
    return trainer


@contract(*NAMES)
def test_memory_between_steps(subject):
    baseline, measured = (held_between_steps(subject, build) - MOMENT_BYTES for build in (stock_trainer, Trainer))
    assert_saving(subject, "master-weights", "weights and masters", baseline=baseline, measured=measured)


# The codec is named so that this saving alone, without a round trip, earns no verdict on compression.
@contract("compression", "MasterAdamW", "compress", "decompress")
def test_memory_of_compressed_moments(subject):
    others = held_between_steps(subject) - MOMENT_BYTES
    assert_saving(
        subject,
        "compression",
        "Adam's moments",
        baseline=MOMENT_BYTES,
        measured=held_between_steps(subject, compress_state=True) - others,
        at_most=tolerances.OPTIMIZER_STATE_SHARE,
    )


@contract("compression", "MasterAdamW", ours=True, depth="default", devices=("npu", "cuda"))
def test_a_loop_over_the_states_tensors_parks_compressed_moments_too(subject):
    def move(device):
        for state in trainer.optimizer.state.values():
            for name, value in state.items():
                if torch.is_tensor(value):
                    state[name] = value.to(device)
        return meter.held() - trainer.params[0].nbytes

    twin = Trainer(subject, shapes=[(2**16,)], compress_state=True).train(0, 1)
    with metered(subject) as meter:
        trainer = Trainer(subject, shapes=[(2**16,)], compress_state=True).train(0)
    parked, back = move("cpu"), move(subject.device)
    assert parked <= tolerances.ALLOCATOR_SLACK * back
    assert_all_identical("a step later", trainer.train(1).values(), twin.values())


@contract(*NAMES)
def test_bad_arguments_are_named(subject):
    param = subject.place(torch.ones(4, dtype=torch.bfloat16)).requires_grad_()
    bad_settings = [("lr", -1.0), ("lr", float("nan")), ("eps", -1.0), ("weight_decay", -1.0)]
    for name, value in [*bad_settings, ("betas", (1.0, 0.9)), ("betas", (0.9, -0.1)), ("betas", (0.9,))]:
        bad = {name: value}
        assert_same_error(subject, name, lambda package, bad=bad: package.MasterAdamW([param], **bad))
    assert_same_error(subject, "param", lambda package: package.MasterAdamW([param]).master(param.detach()))


@contract(*NAMES, ours=True)
def test_a_refused_gradient_or_state_dict_changes_nothing(subject):
    damages = [
        lambda saved: saved.update(version=2),
        lambda saved: saved.pop("param_groups"),
        lambda saved: saved["param_groups"][0]["params"].pop(),
        lambda saved: saved["param_groups"][0].pop("betas"),
        lambda saved: saved["state"][3].pop("master"),
        lambda saved: saved["state"][3].update(exp_avg=saved["state"][3]["exp_avg"].to("meta")),
        lambda saved: saved["param_groups"][0].update(lr="0.1"),
        lambda saved: saved["state"][3].pop("step"),
        lambda saved: saved["state"][3].update(exp_avg=saved["state"][3]["exp_avg"][:-1]),
        lambda saved: saved["state"][3].update(master=saved["state"][3]["master"].bfloat16()),
    ]
    for package in (subject.impl, mindspeed_ref):
        trainer, twin = Trainer(subject, package).train(0), Trainer(subject, package).train(0)
        other = Trainer(subject, package, seed=1, lr=0.5).train(1).optimizer.state_dict()
        for damage in damages:
            damage(saved := copy.deepcopy(other))
            with pytest.raises(ValueError, match=r"state_dict|^lr "):
                trainer.optimizer.load_state_dict(saved)
        trainer.params[0].grad = torch.ones_like(trainer.params[0])
        trainer.params[-1].main_grad = trainer.params[0].grad
        with pytest.raises(ValueError, match="main_grad"):
            trainer.optimizer.step()
        del trainer.params[-1].main_grad
        assert_all_identical("after the refusals", trainer.train(2).values(), twin.train(2).values())
