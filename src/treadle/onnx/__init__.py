"""Export to ONNX: a model is traced, and each primitive of its graph becomes a few operators."""

try:
    from treadle.onnx.exporter import export
except ModuleNotFoundError as error:
    if error.name == "onnx":
        error.add_note("treadle.onnx needs an extra: pip install 'treadle[onnx]'")
    raise

__all__ = ["export"]
