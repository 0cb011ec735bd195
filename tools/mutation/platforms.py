"""Where tests run. Some of the package runs only on an NPU, under Triton or with another release of Megatron."""

from collections.abc import Mapping
from dataclasses import dataclass, field

_CONTRACTS = "conformance/contracts"
# The tests of the gate's own machinery judge nothing in the package.
_MACHINERY = ("benchmarks", "emulator", "examples", "faults", "gate", "job", "mutation", "report", "training")
_ALL = tuple(f"--ignore=tests/{folder}" for folder in _MACHINERY)
_TRITON = "triton==3.7.1"


@dataclass(frozen=True)
class Platform:
    device: str
    # Arguments of pytest.
    tests: tuple[str, ...]
    # What is installed for this platform alone, ahead of the environment's packages.
    requirements: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)


PLATFORMS = {
    "cpu": Platform("cpu", _ALL),
    "npu": Platform("npu", _ALL),
    "triton": Platform(
        "cpu",
        ("tests/device_kernels", *(f"{_CONTRACTS}/master_weights/test_{name}.py" for name in ("adamw", "split"))),
        (_TRITON,),
        {"MINDSPEED_TRITON": "interpret", "TRITON_INTERPRET": "1"},
    ),
    # This release imports Triton, needed or not.
    "megatron-0.19": Platform("cpu", ("tests/adaptor/test_script.py",), ("megatron-core==0.19.2", _TRITON)),
    "megatron-0.12": Platform(
        "cpu",
        (
            *(f"{_CONTRACTS}/experts/test_{name}.py" for name in ("construction", "layer", "sequential")),
            f"{_CONTRACTS}/master_weights/test_checkpoints.py",
            "tests/versions/test_flattened.py",
        ),
        ("megatron-core==0.12.1",),
    ),
}
