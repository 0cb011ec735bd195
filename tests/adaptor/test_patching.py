"""Each kind of row in the table of patches, on a module of our own making."""

import sys
from types import ModuleType

import pytest

from mindspeed_npu.megatron.patching import add, assign, instead, require, with_globals, wrap


@pytest.fixture
def module(monkeypatch):
    class Base:
        def inherited(self):
            return "inherited"

    class Child(Base):
        @staticmethod
        def static():
            """Documented."""
            return "static"

    made = ModuleType("made_up")
    vars(made).update(Child=Child, first=1, second=2)
    monkeypatch.setitem(sys.modules, "made_up", made)
    return made


def shouting(function):
    return lambda *arguments: function(*arguments).upper()


def test_a_row_names_its_target_and_its_reason():
    rows = [make("made_up", {"a": 1, "b": 2}, "why") for make in (add, assign)]
    rows += [wrap("made_up", "a b", shouting, "why"), require("made_up", "a b", "why")]
    assert [row[:2] for row in rows] == 4 * [("made_up: a, b", "why")]


def test_a_wrapped_method_keeps_its_kind_and_its_words_and_returns_to_where_it_was(module):
    before = dict(vars(module.Child))
    with wrap("made_up:Child", "static inherited", shouting, "").change():
        assert (module.Child().static(), module.Child().inherited()) == ("STATIC", "INHERITED")
        assert module.Child.static.__doc__ == "Documented."
    assert vars(module.Child) == before


def test_only_add_makes_a_name(module):
    before = dict(vars(module))
    with add("made_up", {"first": 3, "third": 4}, "").change(), assign("made_up", {"second": 5}, "").change():
        assert (module.first, module.second, module.third) == (3, 5, 4)
    assert vars(module) == before


def test_a_function_reads_other_globals_while_its_module_keeps_its_own(module):
    exec("def read(ask, a=3, *, b=4): return first, second, a, b, ask()", vars(module))
    assert with_globals(module.read, first=5)(lambda: module.first) == (5, 2, 3, 4, 1)
    with pytest.raises(ImportError, match="to call first itself"):
        with_globals(shouting(module.read), first=5)


@pytest.mark.parametrize(
    "change",
    [
        lambda module: assign("made_up", {"first": 3, "third": 4}, "").change(),
        lambda module: wrap("made_up", "third", shouting, "").change(),
        lambda module: wrap("made_up:third", "static", shouting, "").change(),
        lambda module: require("made_up", "first third", "").change(),
        lambda module: instead(module, first=3, third=4),
    ],
)
def test_a_missing_name_is_an_error_and_changes_nothing(module, change):
    before = dict(vars(module))
    with pytest.raises(ImportError, match=r"made_up\.third"), change(module):
        pass
    assert vars(module) == before
