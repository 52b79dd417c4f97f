"""Tensors, primitives and reverse-mode differentiation. Knows nothing of the layers above."""
