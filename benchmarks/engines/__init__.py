"""The ways of running a workload. Each imports only its own library."""

from benchmarks.engines import torch_like
from benchmarks.engines.run import Run, Weights
from benchmarks.workload import Workload

OURS = ("treadle", "treadle-eager")
PEERS = ("pytorch", "torch.compile", "jax")
ENGINES = OURS + PEERS
CAPTURED = ("pytorch-graph", "torch.compile-graph")  # Peers on a GPU only.


def start(
    engine: str,
    workload: Workload,
    weights: Weights | None = None,
    threads: int | None = None,
    device: str = "cpu",
) -> Run:
    """Without `weights`, the library draws its own; for JAX, PyTorch draws them."""
    if engine == "jax":
        from benchmarks.engines import jax_jit

        return jax_jit.start(workload, weights or start("pytorch", workload).weights())
    if engine in OURS:
        return torch_like.start_treadle(workload, weights, threads, device, engine == "treadle")
    if engine in PEERS + CAPTURED:
        compiled, captured = engine.startswith("torch.compile"), engine in CAPTURED
        return torch_like.start_pytorch(workload, weights, threads, device, compiled, captured)
    raise ValueError(f"no engine is named {engine!r}; choose from {', '.join(ENGINES)}")
