"""A pytest plugin for the gate in the interpreter: the run fails unless the contracts have launched every kernel."""

import traceback

import pytest

_reached = set()
_missed_by_workers = []


def pytest_addoption(parser):
    parser.addoption(
        "--kernel-contracts",
        action="store_true",
        help="of the contracts, only those that judge each backend in turn, and of those only the native turn",
    )


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        mark = item.get_closest_marker("contract")
        is_native = mark and mark.kwargs["terms"].portable and not item.callspec.params["subject"]
        return not mark or (is_native and not item.get_closest_marker("ranks"))

    if config.option.kernel_contracts:
        items[:] = filter(is_wanted, items)


@pytest.fixture(autouse=True)
def note_launches(request, monkeypatch):
    from mindspeed_npu.backends.triton_runtime import launching, trial

    start = launching._start

    def noting(kernel, *arguments):
        if not any(frame.f_globals is vars(trial) for frame, _ in traceback.walk_stack(None)):
            _reached.add(kernel)
        start(kernel, *arguments)

    if request.node.get_closest_marker("contract"):
        monkeypatch.setattr(launching, "_start", noting)


def _missed_here():
    from tests.device_kernels.cases import all_cases, launches_of

    kernels = {launch.kernel for case in all_cases().values() for launch in launches_of(case, "npu")}
    return {f"{kernel.fn.__module__}.{kernel.fn.__name__}" for kernel in kernels - _reached}


def pytest_testnodedown(node):
    if "missed" in getattr(node, "workeroutput", {}):
        _missed_by_workers.append(set(node.workeroutput["missed"]))


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session):
    result, config = (yield), session.config
    # Ranks keep what they launch to themselves, so only this selection can be counted.
    if config.option.kernel_contracts and hasattr(config, "workeroutput"):
        config.workeroutput["missed"] = sorted(_missed_here())
    elif config.option.kernel_contracts and (missed := set.intersection(*_missed_by_workers or [_missed_here()])):
        pytest.exit(f"no contract launched {', '.join(sorted(missed))}", returncode=1)
    return result
