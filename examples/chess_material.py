"""Writes a network that only counts material, as an opponent to measure a trained one against.

python examples/chess_material.py material.bin --hidden 128 --king-buckets 4

The mover's view holds `1/2 + x` and the other's `1/2 - x`, where `x` is the balance of material.
The difference of their squares is `2 * x`, so screlu gives a linear function.
"""

import argparse

import numpy as np

from treadle import chess

PAWNS = [1, 3, 3, 5, 9, 0]  # By kind of piece.
QA, QB, SCALE = 255, 64, 400
UNITS = 3  # Of the accumulator, for a pawn. It then holds a lead of 42 pawns.
MIDDLE = 128
NEURONS = 8  # One alone would need a weight beyond 1.98.


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out")
    parser.add_argument("--hidden", type=int, default=128)
    parser.add_argument("--king-buckets", type=int, default=1, help="how many the engine has")
    options = parser.parse_args()
    is_used = np.arange(options.hidden) < NEURONS
    balance = np.tile(np.outer([1, -1], PAWNS).repeat(64), options.king_buckets)
    output = 100 / SCALE / (NEURONS * 4 * (MIDDLE / QA) * (UNITS / QA))
    weights = {
        "l0w": np.outer(balance * UNITS / QA, is_used),
        "l0b": is_used * MIDDLE / QA,
        "l1w": np.outer([output, -output], is_used).reshape(-1, 1),
        "l1b": np.zeros(1),
    }
    chess.write_quantised(options.out, weights, chess.usual_layout(weights, QA, QB))


if __name__ == "__main__":
    main()
