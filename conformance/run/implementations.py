"""Looks at the module that --impl names, from a process of its own, since importing it may do anything."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping

from conformance.run.settings import OURS, THEIRS

_IMPORT_SECONDS = 120
_MARK = "absent names: "
_PROBE = f"""
import importlib, json, sys
module = importlib.import_module(sys.argv[1])
from conformance.run.unsupported import rules_of
from mindspeed_ref import __all__ as names
rules_of(module)
print("\\n{_MARK}" + json.dumps([name for name in names if not hasattr(module, name)]))
"""


def absent_names(impl: str, environment: Mapping[str, str], timeout: float | None) -> list[str]:
    """The public names that `impl` lacks. Raises ImportError if importing it raises.

    If the import crashes or hangs, nothing is known to be absent, and the contracts give the verdict.
    A longer `timeout` is for a module that builds its kernels as it is imported.
    """
    if impl in (OURS, THEIRS, "mindspeed_ref"):
        return []
    if not all(part.isidentifier() for part in impl.split(".")) or impl.endswith(".py"):
        raise ImportError(f"--impl takes a module's name, as in `import my_kernels`, not {impl!r}")
    variables = {**os.environ, **environment}
    # The workers search this process's path too.
    variables["PYTHONPATH"] = os.pathsep.join([*filter(None, [variables.get("PYTHONPATH")]), *sys.path])
    try:
        probe = subprocess.run(
            [sys.executable, "-c", _PROBE, impl],
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=max(_IMPORT_SECONDS, timeout or 0),
        )
    except subprocess.TimeoutExpired:
        return []
    if probe.returncode == 1 and "Traceback" in probe.stderr:
        raise ImportError(f"--impl {impl} cannot be imported: {probe.stderr.strip().splitlines()[-1]}")
    answers = [line.removeprefix(_MARK) for line in probe.stdout.splitlines() if line.startswith(_MARK)]
    return list(json.loads(answers[-1])) if answers else []
