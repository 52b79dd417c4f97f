"""cuBLAS's flags. They only permit less precision, and products here always keep all of it."""

from types import SimpleNamespace

from treadle.cuda import is_available as is_built

__all__ = ["is_built", "matmul"]

matmul = SimpleNamespace(allow_tf32=False)
