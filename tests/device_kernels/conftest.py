import os
from importlib.util import find_spec

# These need a Triton, which `tox -e triton` and `tox -e triton-ascend` install. It either compiles or interprets.
if not find_spec("triton"):
    collect_ignore = ["interpreted", "test_compiled.py"]
else:
    collect_ignore = ["test_compiled.py" if os.environ.get("MINDSPEED_TRITON") == "interpret" else "interpreted"]
