"""Eager code is the tests' reference, so it stays on NumPy however often it is called."""

import math

import treadle

treadle.set_hot_threshold(math.inf)
