"""A recurrence as one loop, and its backward pass as another, so that no code grows with length.

`function` is what layers call. `bodies` traces one step and its gradient into the two loops,
which `looping.loop` runs. `exported` is the form that exporters get.

A *step* is one time step of a cell, and a *trip* is one run of a loop's body. A *state* is carried
from each step to the next. A *row* of a sequence is its slice for one step. An *invariant*, such as
a weight, is the same for all steps.
"""

from treadle.compiler.recurrence.bodies import Step, multiplies_in_loop
from treadle.compiler.recurrence.function import recur

__all__ = ["Step", "multiplies_in_loop", "recur"]
