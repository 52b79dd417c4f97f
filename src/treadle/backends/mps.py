"""Apple's GPUs, which treadle does not use."""


def is_available() -> bool:
    """False: treadle does not run on Apple's GPUs."""
    return False


def is_built() -> bool:
    """False: treadle has no back end for Apple's GPUs."""
    return False
