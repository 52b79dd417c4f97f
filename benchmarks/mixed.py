"""Training steps in bfloat16, with each peer under its own mixed precision."""

from dataclasses import replace

from benchmarks import machine
from benchmarks.measure import Settings
from benchmarks.measure import measure as measure_workload
from benchmarks.tables import LABELS, Row, duration, times

TITLE = "Training steps in bfloat16, and each one's share of its peak"
WORKLOADS = ("wide", "mnist", "gpt", "nnue1024")
ENGINES = ("treadle", "pytorch", "torch.compile", "jax")


def measure(settings: Settings) -> list[Row]:
    peak = machine.peak_flops(settings.threads, settings.avx2, in_bfloat16=True)
    return [row(name, settings, peak) for name in WORKLOADS]


def row(specification: str, settings: Settings, peak: float) -> Row:
    engines = settings.engines or ENGINES
    plain = measure_workload(specification, replace(settings, engines=["treadle"]))
    mixed = measure_workload(specification, replace(settings, engines=engines, is_mixed=True))
    cells = {"Workload": specification}
    for engine in engines:
        cells[LABELS[engine]] = f"fails: {mixed.failures.get(engine)}"
        if timing := mixed.timings.get(engine):
            share = (mixed.flops or 0) / timing.step / peak
            cells[LABELS[engine]] = f"{duration(timing.step)}, {share:.0%}"
    ours, before = mixed.timings.get("treadle"), plain.timings.get("treadle")
    return cells | {
        "Over PyTorch": times(mixed.speed_up("treadle", "pytorch")),
        "Over the fastest peer": times(mixed.ratio),
        "Over its own float32": times(before.step / ours.step if ours and before else None),
        "Peak": f"{peak / 1e9:.0f} GFLOP/s",
    }
