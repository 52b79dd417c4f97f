"""PGN as match runners write it, and as it is after an editor or an accident."""

import random
import re
import textwrap

import numpy as np
import pytest

from tests.chess.games import expected_bytes, games, read
from tests.chess.test_damage import mutated
from treadle import chess

GAME = """[Event "a"]
[Result "0-1"]

1. f3 {book} e5 {+0.25/9 0.1s} 2. g4 {-M2/3} Qh4# {+M1/1} 0-1
"""


def pgn(count, chess960=False):
    text = ""
    for game in games(count, chess960):
        result = ["0-1", "1/2-1/2", "1-0"][game[0].result + 1]
        text += f'[Event "?"]\n[FEN "{game[0].board.fen()}"]\n[Result "{result}"]\n'
        words = [
            f"{x.board.fullmove_number}. " * x.board.turn
            + f"{x.board.san(x.move)} {{{x.sign * x.score / 100:+.2f}/12 0.031s, n=5000}}"
            for x in game
        ]
        moves = textwrap.fill(" ".join([*words, result]), break_on_hyphens=False)
        text += '[Variant "Chess960"]\n' * chess960 + f"\n{moves}\n\n"
    return text


@pytest.mark.parametrize("chess960", [False, True])
def test_games_are_those_of_viriformat(tmp_path, chess960):
    (tmp_path / "a.pgn").write_text(pgn(20, chess960))
    (tmp_path / "a.vf").write_bytes(expected_bytes("viriformat", 20, chess960))
    expected = read(tmp_path / "a.vf")
    expected["score"] = expected["score"].clip(-31000, 31000)
    assert np.array_equal(read(tmp_path / "a.pgn"), expected)


def test_books_mates_and_unfinished_games(tmp_path):
    (tmp_path / "a.pgn").write_text(GAME + GAME.replace("0-1", "*"))
    positions = read(tmp_path / "a.pgn")
    assert positions["score"].tolist() == [32002, 25, -31998, 31999] + [32002] * 4
    assert positions["result"][:4].tolist() == [-1, 1, -1, 1]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", " \n\n\n"),
        lambda text: text.replace("\n\n", "\n").rstrip(),
        lambda text: "; From a match\n" + text.replace("{", "{ ").replace(". ", "."),
        lambda text: text.replace("} e5", "} $1 (1. e4 {+9.00/9}) 1... e5!?"),
        lambda text: text.replace("{+0.25", "{(g4) +0.25").replace(" 0.1s", "\n[%clk 0:01:00]"),
    ],
)
def test_untidy_pgn_reads_like_clean_pgn(tmp_path, change):
    (tmp_path / "clean.pgn").write_text(text := f"{GAME}\n{GAME}")
    (tmp_path / "untidy.pgn").write_bytes(change(text).encode())
    assert np.array_equal(read(tmp_path / "untidy.pgn"), read(tmp_path / "clean.pgn"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("g4", "g5", "line 8: illegal san: 'g5'"),
        ("g4", "--", "line 8: the move is illegal"),
        ("} 0-1", "}", "line 8: the game is cut short"),
        ("} 0-1", "} 1-0", "line 8: the game ends in 1-0, but its tag"),
        ("{book}", "{book", "line 8: a comment has no closing brace"),
        ("0.25", "0,25", "line 8: the score in '+0,25/9 0.1s'"),
        ('[Event "a"]', '[Variant "Atomic"]', "the variant 'Atomic'"),
        ('[Event "a"]', '[FEN "8/8/8/8/8/8/8/8 w - - 0 1"]', "exactly one king"),
        ("[Event", "My games\n[Event", "line 5: expected a game"),
    ],
)
def test_damage_is_placed_and_later_games_are_still_read(tmp_path, old, new, message):
    (path := tmp_path / "a.pgn").write_text(GAME + GAME.replace(old, new) + GAME)
    errors = []
    blocks = list(chess.DataFile(path).positions(on_fault=errors.append))
    assert len(errors) == 1 and message in str(errors[0])
    assert len(blocks[0]) == (12 if "My" in new else 8)


def test_games_without_scores_are_refused(tmp_path, command):
    (tmp_path / "a.pgn").write_text(re.sub(r"\{.*?\}", "", GAME))
    assert "no finished game has a score" in command("convert", "a.pgn", "a.bf", fails=True).err
    assert not (tmp_path / "a.bf").exists()


def test_mutations_are_reported_or_give_sound_games(tmp_path):
    rng, path, reported = random.Random(0), tmp_path / "a.pgn", 0
    for _ in range(200):
        path.write_bytes(mutated(2 * GAME.encode(), rng))
        errors = []
        blocks = list(chess.DataFile(path).positions(on_fault=errors.append))
        assert all(re.fullmatch(r".*a\.pgn: line \d+: .*", str(error)) for error in errors)
        reported += bool(errors)
        chess.write(again := tmp_path / "again.vf", blocks)
        assert len(read(again)) == sum(map(len, blocks))
        again.unlink()
    assert reported > 50
