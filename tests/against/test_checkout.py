"""Finding a user's MindSpeed without running it, and importing it behind the stand-ins."""

import errno
import os
import subprocess
import sys

import pytest

from conformance.against import AgainstError, NoStandInError, resolve, stand_ins_used, why_not_checked

NEVER = "raise SystemExit('this was run')"
MINDSPEED = {"setup.py": "__version__ = '0.12.1'", "mindspeed/__init__.py": NEVER, "mindspeed/megatron_adaptor.py": ""}
LLM = {"mindspeed_llm/__init__.py": NEVER, "mindspeed_llm/training.py": ""}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def megatron_files(minor=12, training=True):
    files = {
        "megatron/core/__init__.py": NEVER,
        "megatron/core/package_info.py": f"MAJOR = 0\nMINOR = {minor}\nPATCH = 1",
    }
    return files | ({"megatron/training/__init__.py": ""} if training else {})


@pytest.fixture
def megatron(tmp_path):
    return write(tmp_path / "Megatron-LM", megatron_files())


def test_a_checkout_its_package_and_an_install_are_found(tmp_path, megatron):
    checkout = write(tmp_path / "mindspeed", MINDSPEED)
    assert resolve([checkout], megatron) == resolve([checkout / "mindspeed", checkout], megatron / "megatron")
    before = str(resolve([checkout], megatron))
    assert before.startswith("MindSpeed 0.12.1 (sources ")
    assert before != str(resolve([write(checkout, {"mindspeed/megatron_adaptor.py": "#"})], megatron))

    installed = {"mindspeed/training.py": "", "mindspeed-0.12.1.dist-info/METADATA": "Name: x\nVersion: 0.12.1\n"}
    against = resolve([write(tmp_path / "site-packages", installed | LLM)], megatron)
    assert (against.mindspeed.version, against.llm.title) == ("0.12.1", "MindSpeed-LLM")


def test_the_megatron_that_was_copied_into_mindspeed_llm_is_used(tmp_path):
    llm = write(tmp_path / "llm", LLM | megatron_files())
    assert resolve([llm, write(tmp_path / "core", MINDSPEED)]).megatron.root == llm


def test_the_commit_is_read_without_running_the_repositorys_hooks(tmp_path, megatron):
    checkout = write(tmp_path / "outer", MINDSPEED | {f"inner/{name}": text for name, text in MINDSPEED.items()})

    def git(*words):
        return subprocess.check_output(
            ["git", "-c", "user.name=a", "-c", "user.email=a@b", *words], cwd=checkout, text=True
        )

    git("init", "-q")
    git("add", "mindspeed")
    git("commit", "-q", "-m", "a")
    git("config", "core.fsmonitor", f"touch {tmp_path / 'ran'}")
    assert str(resolve([checkout], megatron)) == f"MindSpeed {git('rev-parse', 'HEAD')[:8]} on Megatron 0.12.1"
    assert resolve([checkout / "inner"], megatron).mindspeed.commit is None
    write(checkout, {"mindspeed/megatron_adaptor.py": "#"})
    assert f"{git('rev-parse', 'HEAD')[:8]} with edits (sources " in str(resolve([checkout], megatron))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("given", "megatron_there", "cause"),
    [
        ([{}], megatron_files(), "does not exist"),
        ([{"README.md": ""}], megatron_files(), "holds no package mindspeed or mindspeed_llm"),
        ([{"mindspeed/__init__.py": ""}], megatron_files(), "placeholder"),
        ([{"mindspeed/ops.py": ""}], megatron_files(), "no megatron_adaptor"),
        ([MINDSPEED, MINDSPEED], megatron_files(), "two copies of MindSpeed"),
        ([LLM], megatron_files(), "Repeat --against"),
        ([MINDSPEED], {"megatron/x.py": ""}, "holds no package megatron/core"),
        ([MINDSPEED], megatron_files(training=False), "no megatron.training"),
        ([MINDSPEED], megatron_files(16), r"is for Megatron 0\.12\.1, but .* is 0\.16\.1"),
        ([MINDSPEED | {"README.md": "git checkout core_r0.17.0"}], megatron_files(), r"is for Megatron 0\.17\.0"),
        ([MINDSPEED], megatron_files() | {"torch/__init__.py": ""}, "another Python"),
    ],
)
def test_what_cannot_be_judged_is_refused_with_its_cause(tmp_path, given, megatron_there, cause):
    paths = [write(tmp_path / str(index), files) for index, files in enumerate(given)]
    with pytest.raises(AgainstError, match=cause):
        resolve(paths, write(tmp_path / "megatron", megatron_there))


def test_only_our_own_lacks_are_excused():
    wrapped = RuntimeError("in backward")
    wrapped.__cause__ = NoStandInError("lcal")
    assert why_not_checked(wrapped) == "lcal"
    assert "Install protobuf" in why_not_checked(ModuleNotFoundError(name="google.protobuf"))
    assert why_not_checked(ModuleNotFoundError(name="mindspeed.gone")) is None
    assert why_not_checked(NotImplementedError()) is None
    assert "No space" in why_not_checked(OSError(errno.ENOSPC, "No space left on device"))
    assert why_not_checked(FileNotFoundError(errno.ENOENT, "No such file")) is None
    assert "transformers of this Python" in why_not_checked(ImportError("cannot import name", name="transformers"))


@pytest.mark.parametrize("is_optional", [False, True])
def test_a_fault_in_the_fallback_for_an_optional_package_is_not_excused(is_optional):
    def start():
        try:
            import not_installed_anywhere  # noqa: F401
        except ImportError:
            if is_optional:
                return {}["fallback"]
            raise LookupError("it is needed")  # noqa: B904

    with pytest.raises(LookupError) as caught:
        start()
    assert (why_not_checked(caught.value) is None) == is_optional


SEAMS = {
    "json.py": NEVER,
    "mindspeed/__init__.py": "",
    "mindspeed/op_builder/__init__.py": "from .builder import MindSpeedOpBuilder",
    "mindspeed/op_builder/builder.py": """
import torchair.ge
class MindSpeedOpBuilder:
    def __init__(self, name): self.name = name
    def load(self): raise SystemExit('this compiles')
""",
    "mindspeed/megatron_adaptor.py": """
import sys
from torch.utils.cpp_extension import load
from mindspeed.op_builder import MindSpeedOpBuilder
flags, swiglu = sys.argv[1:], MindSpeedOpBuilder('swiglu').load()
uncalled, unknown = MindSpeedOpBuilder('rms_norm').load().rms_norm, load(name='lcal', sources=['lcal.cpp'])
if '--more' in flags:
    import not_installed_anywhere
""",
}
CHILD = """
import pytest, torch
from conformance import against
with pytest.raises(against.AgainstError, match='Install not_installed_anywhere'):
    against.load(['--more'])
against.load(['--flag', '1'])
from mindspeed import megatron_adaptor as theirs
assert theirs.flags == ['--flag', '1']
assert theirs.swiglu.swiglu(torch.zeros(4)).shape == (2,)
with pytest.raises(against.NoStandInError, match='lcal.pure_matmul'):
    theirs.unknown.pure_matmul()
"""


def test_a_child_imports_it_behind_stand_ins_and_writes_nothing_there(tmp_path, megatron):
    checkout, scratch = write(tmp_path / "checkout", SEAMS), tmp_path / "scratch"
    before = sorted(checkout.rglob("*"))
    base = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    subprocess.run(
        [sys.executable, "-c", CHILD], env=resolve([checkout], megatron).environment(scratch, base), check=True
    )
    assert stand_ins_used(scratch) == ["swiglu.swiglu"]
    assert sorted(checkout.rglob("*")) == before
