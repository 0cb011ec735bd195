"""Nothing public escapes the gate."""

import inspect
import pkgutil
from importlib import import_module

import mindspeed_ref
from conformance import contracts
from conformance.contract import contract
from conformance.run.settings import SAVING_FEATURES

# These have no formula. Three switch features on inside Megatron, and the training contracts hold them to stock's
# results; `observe` only shows calls.
INTEGRATION_ONLY = {"enable", "disable", "add_arguments", "observe"}


def public_names(package):
    found = {name for name, value in vars(package).items() if not name.startswith("_") and not inspect.ismodule(value)}
    return found | set(package.__all__)


def names_under_contract():
    modules = [
        import_module(found.name) for found in pkgutil.walk_packages(contracts.__path__, f"{contracts.__name__}.")
    ]
    tests = [test for module in modules for name, test in vars(module).items() if name.startswith("test_")]
    marks = [mark for test in tests for mark in getattr(test, "pytestmark", []) if mark.name == "contract"]
    return {name for mark in marks for name in mark.kwargs["terms"].names}


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@contract(SAVING_FEATURES)
def test_every_public_name_has_a_reference_twin(subject):
    names = public_names(subject.impl) - INTEGRATION_ONLY
    assert names == public_names(mindspeed_ref)
    for name in sorted(names - {"Compressed"}):  # only compress() and from_bytes() make one
        assert parameters(getattr(subject.impl, name)) == parameters(getattr(mindspeed_ref, name)), name


@contract(SAVING_FEATURES)
def test_every_public_name_has_a_contract(subject):
    assert public_names(subject.impl) - INTEGRATION_ONLY - names_under_contract() == set()
