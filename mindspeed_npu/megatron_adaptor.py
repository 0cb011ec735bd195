"""Importing this module enables what the process's command line asks for."""

import sys

from mindspeed_npu.megatron import enable
from mindspeed_npu.megatron.arguments import options_on_command_line

enable(**options_on_command_line(sys.argv[1:]))
