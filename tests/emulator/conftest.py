import dataclasses

import pytest

from conformance import emulator


@pytest.fixture
def on_chip(ranks):
    """Gives the test's ranks as another chip."""
    return lambda chip: dataclasses.replace(ranks, environment=emulator.environment(chip))
