"""Arithmetic as LLVM IR that any target can compile, at any number of lanes."""
