"""Loops in a graph: the primitive that runs a body many times, and the pass that finds bodies.

`loop` is the primitive. `rolling` turns an unrolled Python loop into it, with `periods` to find the
repetition and `rows` to rebuild the graph around it.
"""
