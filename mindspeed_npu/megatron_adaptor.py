"""Importing this module enables what the process's command line asks for."""

import sys

from mindspeed_npu.megatron import enable
from mindspeed_npu.megatron.command_line import flags_in, options_on_command_line
from mindspeed_npu.megatron.flags.idle import announce_idle
from mindspeed_npu.megatron.flags.refused import refuse_unsupported

refuse_unsupported(flags_in(sys.argv[1:]))
enable(**options_on_command_line(sys.argv[1:]))
announce_idle(flags_in(sys.argv[1:]))
