"""Each row of the table of flags that we lack is whole, and says what leaving its flags out costs."""

import re

import pytest

from mindspeed_npu.megatron.lacking import GAPS, explain_lacking

ADVICE = {"nothing": "leave out$", "speed": "stays the same$", "same computation": "no equivalent$"}


@pytest.mark.parametrize("gap", GAPS, ids=lambda gap: gap.what)
def test_each_flag_is_well_formed_and_is_explained_by_its_own_row(gap):
    assert gap.loses in ADVICE
    assert gap.flags
    for flag in gap.flags:
        assert re.fullmatch(r"--[a-z][a-z0-9]*(-[a-z0-9]+)*", flag)
        (line,) = explain_lacking([flag, "--lr"])
        assert line.startswith(f"{flag} ({gap.what}): ")
        assert line.endswith(gap.instead) if gap.instead else re.search(ADVICE[gap.loses], line)
