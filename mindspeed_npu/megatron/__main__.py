"""`python -m mindspeed_npu.megatron`: prints every flag, and every patch for the installed release, with its reason."""

from itertools import chain

from mindspeed_npu.megatron import script, versions
from mindspeed_npu.megatron.features import FEATURES, FLAGS, hooks, written
from mindspeed_npu.megatron.flags.idle import ROWS
from mindspeed_npu.megatron.flags.refused import GAPS
from mindspeed_npu.megatron.patches.device import choose_device
from mindspeed_npu.megatron.patches.table import patches_for


def main() -> None:
    for feature in FEATURES:
        print(f"Flags of {feature.name}")
        for name in feature.option_names():
            print(f"  {written(name)}: {FLAGS[name].help} [{FLAGS[name].effect.value}]")
    print("Flags without effect")
    for row in ROWS:
        print(f"  {row.what}{' (would save memory)' * row.saves_memory}: {' '.join(row.flags)}")
    print("Flags that are refused")
    for gap in GAPS:
        values = [f"(some values of {flag})" for flag in gap.values]
        print(f"  {gap.what}: {' '.join([*gap.flags, *values])}")
    device = choose_device("auto")
    print(f"Patches for megatron-core {versions.installed()} on {device}")
    for patch in chain(patches_for(device), script.patches_for(device, lambda _: None)):
        print(f"  {patch.target}\n      {patch.reason}")
    print("Changes to each layer as it is built")
    for hook in (*hooks("adapt_submodules"), *hooks("adapt_layer")):
        print(f"  {hook.__module__}: {hook.__name__}\n      {hook.__doc__}")


if __name__ == "__main__":
    main()
