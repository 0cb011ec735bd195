"""The projection to queries, keys and values of an 8B model, with its norm."""

from benchmarks.bench import Bench, Target, only
from benchmarks.results import OURS
from benchmarks.rows import norm_linear
from benchmarks.rows.norm_linear import BARE, EAGER

_ROUNDS, _BURST = 25, 10


def measure(bench: Bench) -> None:
    shape = rows, width, outputs = norm_linear.shape_of(bench) if bench.tiny else (8192, 4096, 6144)
    for norm in ("RMSNorm", "LayerNorm"):
        works = norm_linear.contenders(bench, norm_linear.case_of(bench, shape, norm))
        readings = bench.race(works, _ROUNDS, burst=_BURST)
        bench.record(f"{rows} x {width} to {outputs}, {norm}", readings, [BARE], Target(1.12))
        bench.record(f"The same beside torch's {norm}", only(readings, OURS, EAGER), [EAGER], Target(1.0))
    bench.note_rate("The bare linear does", readings, BARE, 6 * rows * width * outputs / 1e12, "TFLOP/s")
