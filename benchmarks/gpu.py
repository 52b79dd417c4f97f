"""The workloads on a GPU, with every engine in full float32."""

from dataclasses import replace

from benchmarks import measure as measuring
from benchmarks.catalogue import GROUPS
from benchmarks.engines import CAPTURED, PEERS
from benchmarks.measure import Settings

TITLE = "On a GPU"
ENGINES = ("treadle", *PEERS, *CAPTURED)
TARGETS = {"tiny": 2, "tabular": 2, "pinn": 2, "fm": 2, "nnue128": 3, "nnue1024": 3}


def measure(settings: Settings) -> list[dict[str, str]]:
    """Raises `BenchmarkError` where there is no GPU."""
    script = "import treadle; print(treadle.cuda.get_device_name())"
    card = measuring.run_python(["-c", script], settings).strip()
    settings = replace(settings, device="cuda", engines=settings.engines or ENGINES)
    return [_row(name, card, settings) for name in GROUPS["workloads"]]


def _row(name: str, card: str, settings: Settings) -> dict[str, str]:
    result = measuring.measure(name, settings)
    row = {card: name}
    for engine in settings.engines or ():
        timing = result.timings.get(engine)
        row[engine] = f"{timing.step * 1e6:,.0f} µs" if timing else result.failures[engine]
    ratio = f"{result.ratio:.1f}x" if result.ratio else ""
    return row | {"Ratio": ratio, "Target": f"{TARGETS.get(name, 1)}x"}
