"""Runs a Python function once, and makes of it a graph and the Python that surrounds each call.

`tracer` records the tensor operations. `watch` and `arguments` guard the Python values that the
function read, `results` rebuilds what it returned and assigned, `history` differentiates that on
demand, and `call` joins these around the native code. `trace` runs them in order.
"""
