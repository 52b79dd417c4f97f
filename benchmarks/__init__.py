"""Times training steps on treadle, PyTorch and JAX. See `python -m benchmarks --help`.

To profile one workload, build its step in a script:

    from benchmarks import build

    run = build("tabular:batch=1000,hidden=100")
    print(run.step.profile(*run.batches[0]))
"""

from benchmarks.catalogue import parse
from benchmarks.engines import Run, start


def build(specification: str, engine: str = "treadle", device: str = "cpu") -> Run:
    """A workload, ready to step in this process."""
    return start(engine, parse(specification), device=device)
