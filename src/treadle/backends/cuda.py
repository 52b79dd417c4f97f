"""cuBLAS's flags. As in PyTorch, they have no effect on a CPU."""

from types import SimpleNamespace

matmul = SimpleNamespace(allow_tf32=False)


def is_built() -> bool:
    return False
