"""PyTorch's functions: they check arguments, promote types, and apply primitives."""
