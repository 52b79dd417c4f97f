"""Make training data: a UCI engine plays itself, and its scores go in the comments of a PGN file.

python examples/chess_selfplay.py /usr/games/stockfish games.pgn --positions 2000000 --nodes 500
"""

import argparse
import random
import subprocess

import chess

RANDOM_PLIES = 8
DECISIVE = 1500
"""A game ends once a side is this many centipawns ahead."""


def search(engine, board, nodes):
    """The engine's move, and its score in centipawns for the side to move."""
    moves = " ".join(move.uci() for move in board.move_stack)
    print(f"position startpos moves {moves}\ngo nodes {nodes}", file=engine.stdin, flush=True)
    score = 0
    for line in engine.stdout:
        words = line.split()
        if "score" in words:
            kind, value = words[words.index("score") + 1 :][:2]
            score = int(value) if kind == "cp" else DECISIVE * (1 if int(value) > 0 else -1)
        elif words[:1] == ["bestmove"]:
            return chess.Move.from_uci(words[1]), score
    raise SystemExit("the engine stopped")


def play(engine, nodes, rng):
    """One game as PGN, and the number of its scored positions."""
    board, words, result = chess.Board(), [], None
    opening = RANDOM_PLIES + rng.randrange(2)
    while result is None:
        number = f"{board.fullmove_number}. " if board.turn else ""
        if board.ply() < opening:
            move, comment = rng.choice(list(board.legal_moves)), "book"
        else:
            move, score = search(engine, board, nodes)
            comment = f"{score / 100:+.2f}/1"
            if abs(score) >= DECISIVE:
                result = "1-0" if (score > 0) == board.turn else "0-1"
        words.append(f"{number}{board.san_and_push(move)} {{{comment}}}")
        if outcome := board.outcome():
            result = outcome.result()
        elif result is None and (board.halfmove_clock >= 40 or board.is_repetition(2)):
            result = "1/2-1/2"
    return f'[Result "{result}"]\n\n{" ".join(words)} {result}\n\n', max(board.ply() - opening, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine")
    parser.add_argument("out")
    parser.add_argument("--positions", type=int, default=2_000_000)
    parser.add_argument("--nodes", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, pipe, made = random.Random(options.seed), subprocess.PIPE, 0
    with (
        open(options.out, "x") as out,
        subprocess.Popen([options.engine], stdin=pipe, stdout=pipe, text=True) as engine,
    ):
        while made < options.positions:
            game, positions = play(engine, options.nodes, rng)
            out.write(game)
            made += positions


if __name__ == "__main__":
    main()
