"""The options of the latest `enable()`. A patch reads them while an object is built, so built objects keep theirs."""

from mindspeed_npu.megatron.features import Options

_options = Options()


def options() -> Options:
    return _options


def replace(new: Options) -> None:
    global _options
    _options = new
