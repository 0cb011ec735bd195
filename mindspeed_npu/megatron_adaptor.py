"""Importing this module enables what the process's command line asks for."""

import sys

from mindspeed_npu.megatron import enable
from mindspeed_npu.megatron.arguments import flags_in, options_on_command_line
from mindspeed_npu.megatron.lacking import refuse_lacking

refuse_lacking(flags_in(sys.argv[1:]))
enable(**options_on_command_line(sys.argv[1:]))
