import pytest

import conformance


@pytest.fixture
def watch(tmp_path):
    """`conformance.watch`, saving in the test's own folder, and stopped when the test ends."""
    started = []

    def start(every=1, **options):
        started.append(conformance.watch(every, **{"folder": tmp_path / "cases", **options}))
        return started[-1]

    yield start
    for each in started:
        each.stop()
