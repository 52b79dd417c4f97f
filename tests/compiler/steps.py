"""The benchmarks' training steps, as graphs."""

from benchmarks import build
from treadle.compiler.explaining import rehearse


def traced_step(workload, warm_up=0):
    """The graph of one step, and its inputs."""
    run = build(workload)
    for _ in range(warm_up):
        run.step(*run.batches[0])
    (program,) = rehearse(run.step.__wrapped__, run.batches[-1], {}).programs
    return program.graph, [array.copy() for array in program.arrays]
