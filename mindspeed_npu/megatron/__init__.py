"""The features inside Megatron. Nothing is imported from Megatron, and nothing changes, until `enable()`."""

from mindspeed_npu.megatron.command_line import add_arguments

__all__ = ["add_arguments", "disable", "enable"]


def enable(*, device: str = "auto", **options: object) -> None:
    """Adapts Megatron to the device, and switches features on for what is built from now on.

    Call it before or after importing Megatron. The options are MindSpeed's flag names with underscores, and all
    are off by default. Each call replaces the earlier options; models and optimizers already built keep theirs.
    `device` is "npu", "cuda" or "cpu"; "auto" takes the first of these that torch can use.
    Bad options raise ValueError, and MindSpeed's own adaptor in the process RuntimeError. Neither changes anything.
    """
    # Imported late, so that flags can be read and checked without loading torch.
    from mindspeed_npu.megatron import switch

    switch.turn_on(device, options)


def disable() -> None:
    """Undoes every patch. Without CUDA, Megatron then no longer runs, not even a model that is already built."""
    from mindspeed_npu.megatron import switch

    switch.turn_off()
