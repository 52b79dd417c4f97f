"""Export to C: an object file with the weights inside, and a header that says how to call it."""

from treadle.deploy.exporter import export

__all__ = ["export"]
