"""cuDNN's flags. As in PyTorch, they have no effect on a CPU."""

enabled = True
benchmark = False
deterministic = False
allow_tf32 = True


def is_available() -> bool:
    """False: treadle does not use cuDNN."""
    return False
