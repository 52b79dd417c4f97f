"""Derives the constants of the compiler's elementary functions, and prints them as a module.

    python scripts/fit_coefficients.py > src/treadle/compiler/codegen/coefficients.py

Each polynomial is the shortest that keeps the relative error of the finished function within a
budget. Remez's exchange algorithm finds it, in 256-bit arithmetic on a grid.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np

mp.mp.prec = 256
FORMATS = (np.finfo(np.float32), np.finfo(np.float64))
GRID_POINTS = 400


class Fit(NamedTuple):
    formula: str
    target: Callable
    weight: Callable  # The finished function's relative error, per unit of error in P.
    interval: tuple
    budget: float  # In units of the format's epsilon.


def fits(info: np.finfo) -> dict[str, Fit]:
    # The intervals have a margin, since the reductions round.
    half_ln2 = mp.ln2 / 2 * 1.001
    around_zero = (-half_ln2, half_ln2)
    log_squares = (0, (3 - 2 * mp.sqrt(2)) ** 2 * 1.001)
    angle_squares = (0, (mp.pi / 4 * 1.02) ** 2)
    root = mp.sqrt
    table = {
        "EXP": Fit(
            "exp r = 1 + r P(r)",
            lambda r: mp.expm1(r) / r,
            lambda r: abs(r) / mp.exp(r),
            around_zero,
            0.8 if info.bits == 32 else 0.1,
        ),
        "EXPM1": Fit(
            "expm1 r = r + r² P(r)",
            lambda r: (mp.expm1(r) - r) / r**2,
            lambda r: abs(r**2 / mp.expm1(r)),
            around_zero,
            0.25,
        ),
        "ERF": Fit(
            "erf x = 1 - exp(-x P(x))",
            lambda x: -mp.log(mp.erfc(x)) / x,
            # The floor keeps P in check at the far end, where the result must round to one.
            lambda x: x * mp.erfc(x) / mp.erf(x) + 16 * float(info.eps),
            (0, root((info.nmant + 2) * mp.ln2)),
            0.5,
        ),
        "LOG": Fit(
            "2 atanh s = 2s + s³ P(s²)",
            lambda z: 2 * (mp.atanh(root(z)) / root(z) - 1) / z,
            lambda z: z / 2,
            log_squares,
            0.25,
        ),
        "SIN": Fit(
            "sin r = r + r³ P(r²)",
            lambda z: (mp.sinc(root(z)) - 1) / z,
            lambda z: z / mp.sinc(root(z)),
            angle_squares,
            0.25,
        ),
        "COS": Fit(
            "cos r = 1 + r² P(r²)",
            lambda z: (mp.cos(root(z)) - 1) / z,
            lambda z: z / mp.cos(root(z)),
            angle_squares,
            0.25,
        ),
        "ATAN": Fit(
            "atan t = t + t³ P(t²)",
            lambda z: (mp.atan(root(z)) / root(z) - 1) / z,
            lambda z: z * root(z) / mp.atan(root(z)),
            (0, 1),
            0.25,
        ),
    }
    if info.bits == 64:
        table["LONG_LOG"] = Fit(
            "2 atanh s = 2s + 2s³/3 + s⁵ P(s²)",
            lambda z: 2 * (mp.atanh(root(z)) / root(z) - 1 - z / 3) / z**2,
            lambda z: z**2 / 2,
            log_squares,
            2**-11,
        )
    return table


def remez(samples: list[tuple], terms: int) -> tuple[list, float]:
    """The coefficients with the least worst error on (point, target, weight), and that error."""
    chosen = [(2 * i + 1) * len(samples) // (2 * terms + 2) for i in range(terms + 1)]
    while True:
        # Make the error equal in size and alternating in sign at the chosen points.
        rows = [
            [samples[i][0] ** degree for degree in range(terms)] + [(-1) ** turn / samples[i][2]]
            for turn, i in enumerate(chosen)
        ]
        *coefficients, level = mp.lu_solve(rows, [samples[i][1] for i in chosen])
        errors = [(mp.polyval(coefficients[::-1], x) - y) * weight for x, y, weight in samples]
        worst = max(map(abs, errors))
        if worst < abs(level) * 1.001:
            return coefficients, worst
        # Move them to the peaks of the error.
        runs = itertools.groupby(enumerate(errors), key=lambda pair: pair[1] > 0)
        chosen = [max(run, key=lambda pair: abs(pair[1]))[0] for _, run in runs]
        while len(chosen) > terms + 1:
            chosen.pop(0 if abs(errors[chosen[0]]) < abs(errors[chosen[-1]]) else -1)


def shortest_polynomial(fit: Fit, info: np.finfo) -> tuple[float, ...]:
    low, high = fit.interval
    angles = [mp.pi * (i + 0.5) / GRID_POINTS for i in range(GRID_POINTS)]
    points = [low + (high - low) * (1 - mp.cos(angle)) / 2 for angle in angles]
    samples = [(x, fit.target(x), fit.weight(x)) for x in points]
    for terms in itertools.count(2):
        coefficients, error = remez(samples, terms)
        if error < fit.budget * float(info.eps):
            return tuple(rounded(coefficient, info) for coefficient in coefficients)


def rounded(number: mp.mpf, info: np.finfo) -> float:
    return float(info.dtype.type(float(number)))


def parts(number: mp.mpf, count: int, info: np.finfo) -> tuple[float, ...]:
    """Floats that add up to `number`, each holding what those before it could not."""
    head = rounded(number, info)
    return (head, *parts(number - head, count - 1, info)) if count > 1 else (head,)


def print_table(name: str, comment: str, rows: dict[int, tuple[float, ...]]) -> None:
    print(f"\n# {comment}\n{name} = {{")
    for size, row in rows.items():
        print(f"    {size}: (", *(f"        {number!r}," for number in row), "    ),", sep="\n")
    print("}")


def main() -> None:
    print('"""Constants of the elementary functions, written by scripts/fit_coefficients.py.\n')
    print("Tables are keyed by the float's size in bytes. A polynomial P starts at its constant.")
    print('"""')
    problems = {info: fits(info) for info in FORMATS}
    for name, fit in problems[FORMATS[-1]].items():
        rows = {
            info.dtype.itemsize: shortest_polynomial(table[name], info)
            for info, table in problems.items()
            if name in table
        }
        print_table(name, fit.formula, rows)
    for name, symbol, number, count in ("LN2", "ln 2", mp.ln2, 2), ("HALF_PI", "π/2", mp.pi / 2, 3):
        rows = {info.dtype.itemsize: parts(number, count, info) for info in FORMATS}
        print_table(f"{name}_PARTS", f"Floats that add up to {symbol}", rows)

    print("\n# 2/π in base 2**52, each digit as a fraction: enough for the largest float64.")
    print("TWO_OVER_PI_DIGITS = (")
    with mp.workprec(2048):
        for place in range(1, 24):
            digit = int(mp.ldexp(2 / mp.pi, 52 * place)) % 2**52
            print(f"    {digit / 2**52!r},")
    print(")")


if __name__ == "__main__":
    main()
