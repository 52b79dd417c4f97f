"""The benchmarks' training steps, as graphs."""

from benchmarks import build


def traced_step(workload, warm_up=0):
    """The graph of one step, and its inputs."""
    run = build(workload)
    for _ in range(warm_up):
        run.step(*run.batches[0])
    call = run.step._trace(run.batches[-1], {}).call
    return call.graph, [array.copy() for array in call.arrays()]
