"""Megatron is optional. Without it, a file of contracts that needs it is reported as not run, and the rest run."""

import pytest

from conformance.run.settings import FEATURES

_FEATURE_OF_FOLDER = {
    "fp8": ("experts", "norm-linear"),
    "context_parallel": ("attention",),
    "router": ("models",),
    "pipeline": ("models",),
    **{name.replace("-", "_"): (name,) for name in FEATURES},
}


class _File(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            if getattr(error.__cause__, "name", None) not in ("megatron", "megatron.core"):
                raise
        # It loads torch, and this file is read before the emulated NPU is in place.
        from conformance.contract import contract

        @contract(_FEATURE_OF_FOLDER.get(self.path.parent.name, FEATURES))
        def not_run():
            pytest.skip('needs megatron-core, which `pip install ".[megatron]"` brings')

        # pytest would otherwise import the file again, for its marks and fixtures.
        self.obj = type(pytest)(self.path.stem)
        return [pytest.Function.from_parent(self, name="every_contract", callobj=not_run)]


def pytest_pycollect_makemodule(module_path, parent):
    return _File.from_parent(parent, path=module_path)
