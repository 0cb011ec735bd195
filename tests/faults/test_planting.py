import os
import subprocess
import sys

import pytest

from conformance.faults.catalog import FAULTS
from conformance.faults.fault import Edit
from conformance.faults.planting import PlantingError, edited_sources, plant
from conformance.run.settings import FEATURES


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_every_fault_still_plants(fault):
    """If this fails, the code under the fault has changed: adjust its edit in conformance/faults/catalog."""
    assert len(edited_sources(fault.edits)) == len({edit.file for edit in fault.edits}) > 0


def test_names_are_unique_and_every_feature_has_faults():
    assert len({fault.name for fault in FAULTS}) == len(FAULTS)
    assert {fault.feature for fault in FAULTS} == set(FEATURES)


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (Edit("no_such_file.py", "a", "b"), "is gone"),
        (Edit("param_sync.py", "no such text", ""), "0 times"),
        (Edit("param_sync.py", "import", "import"), "times, and not once"),
        (Edit("param_sync.py", "def sync_params(", "def sync_params(("), "no longer compiles"),
        (Edit("param_sync.py", "def sync_params(", "def sync_params(  # a remark"), "changes no code"),
        (Edit("backends/masters/cpu.py", "def _adamw(", "def _other("), "compiled kernel"),
    ],
)
def test_an_edit_that_does_not_fit_is_refused(edit, complaint):
    with pytest.raises(PlantingError, match=complaint):
        edited_sources([edit])


def test_another_program_gets_the_fault_from_the_real_files_place(tmp_path):
    """numba files its cache under that place."""
    import mindspeed_npu.param_sync

    plant([Edit("param_sync.py", "def sync_params(", "PLANTED = True\ndef sync_params(")], tmp_path)
    program = "from mindspeed_npu import param_sync as m; print(m.PLANTED, m.sync_params.__code__.co_filename)"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120
    )
    assert child.stdout.splitlines()[-1:] == [f"True {mindspeed_npu.param_sync.__file__}"], child.stderr
