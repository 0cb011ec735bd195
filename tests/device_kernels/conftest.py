from importlib.util import find_spec

# These need a Triton, which `tox -e triton` and `tox -e triton-ascend` install.
collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]
