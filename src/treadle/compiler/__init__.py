"""Turns a Python function over tensors into machine code. It knows primitives only."""
