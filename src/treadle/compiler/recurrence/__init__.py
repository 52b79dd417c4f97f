"""A recurrence as one loop, and its backward pass as another, so that no code grows with length.

`function` is what layers call. `bodies` traces one step and its gradient into the two loops, and
`loop` is the primitive that runs them.
"""

from treadle.compiler.recurrence.bodies import Step, multiplies_in_loop
from treadle.compiler.recurrence.function import recur

__all__ = ["Step", "multiplies_in_loop", "recur"]
