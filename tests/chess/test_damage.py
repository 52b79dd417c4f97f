"""Damaged and mistaken files give their name and the place, and leave nothing half-written."""

import itertools
import random
import re
import struct

import chess as python_chess
import numpy as np
import pytest

from tests.chess.games import EXTENSIONS, games, read, turns, viriformat, write
from treadle import chess

PLACE = r": (byte|line) (\d+): "
START = python_chess.STARTING_FEN


def mutated(data, rng):
    data, place = bytearray(data), rng.randrange(len(data))
    match rng.randrange(6):
        case 0:
            del data[place:]
        case 1:
            del data[place : place + rng.choice([1, 4, 32])]
        case 2:
            data[place:place] = rng.randbytes(rng.choice([1, 4, 32]))
        case 3:
            data[place : place + 8] = rng.choice([bytes(8), b"\xff" * 8, rng.randbytes(8)])
        case _:
            data[place] ^= 1 << rng.randrange(8)
    return data


@pytest.mark.parametrize("format", EXTENSIONS)
def test_mutations_are_reported_or_give_sound_positions(tmp_path, format):
    path, rng = write(tmp_path, format, 5), random.Random(format)
    original, reported = path.read_bytes(), 0
    for _ in range(300):
        path.write_bytes(data := mutated(original, rng))
        file, errors = chess.DataFile(path, format), []
        blocks = [x for span in file.spans() for x in file.positions(span, on_fault=errors.append)]
        for error in errors:
            match = re.match(re.escape(str(path)) + PLACE, str(error))
            assert match and int(match[2]) <= len(data) and "\n" not in str(error)
        reported += bool(errors)
        # What is left must be fit to train on, and to write.
        for target in {format, "bulletformat"}:
            chess.write(tmp_path / "again", blocks, target)
            assert len(read(tmp_path / "again", target)) == sum(map(len, blocks))
            (tmp_path / "again").unlink()
    assert reported > 150


def test_the_moves_accepted_are_the_legal_ones(tmp_path):
    path, rng = tmp_path / "moves.plain", random.Random(0)
    lines, expected = [], []
    for board, *_ in rng.sample(turns(), 60):
        fen, legal = board.fen(), set(board.legal_moves)
        for origin, target in itertools.product(board.piece_map(), range(64)):
            move = python_chess.Move(origin, target)
            if move and board.color_at(origin) == board.turn and not board.is_castling(move):
                lines.append(
                    f"fen {fen}\nmove {move}\nscore {len(lines) % 9999}\nply 1\nresult 0\ne\n"
                )
                expected += [move.uci()] * (move in legal)
    path.write_text("".join(lines))
    blocks = chess.DataFile(path).positions(on_fault=lambda error: None)
    assert [chess.uci(move) for block in blocks for move in block["move"]] == expected


@pytest.mark.parametrize(("actual", "claimed"), list(itertools.permutations(EXTENSIONS, 2)))
def test_a_file_in_another_format(tmp_path, command, actual, claimed):
    path = write(tmp_path, actual, 10)
    message = command("convert", path.name, "new.bf", "--from", claimed, fails=True).err
    assert re.fullmatch(f"error: {path.name}{PLACE}.*\n", message)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("format", "place", "new", "message"),
    [
        ("bulletformat", 64, b"\xff" * 8, "byte 64: the board has more than 32"),
        ("bulletformat", 72, b"\x16", "byte 64: a piece code"),
        ("bulletformat", 72, b"\x55", "byte 64: each side must have exactly one king"),
        ("bulletformat", 90, b"\x03", "byte 64: the result"),
        ("bulletformat", 91, b"\xc4", "byte 64: a king is not on"),
        ("marlinformat", 40, b"\x77", "byte 32: a piece code"),
        ("marlinformat", 56, b"\x7f", "byte 32: the en passant square"),
        ("viriformat", 30, b"\x03", "byte 0: the result"),
        ("viriformat", 32, b"\xff\x0f", "byte 32: the move is illegal"),
        ("binpack", 0, b"PNIB", "byte 0: a chunk should start"),
        ("binpack", 4, b"\xff" * 4, "byte 0: a chunk claims 4,294,967,295 bytes"),
        ("binpack", 32, b"\x3f\x00", "byte 32: the move is illegal"),
    ],
)
def test_the_place_and_the_cause_are_exact(tmp_path, format, place, new, message):
    path = write(tmp_path, format)
    data = path.read_bytes()
    path.write_bytes(data[:place] + new + data[place + len(new) :])
    with pytest.raises(chess.DataError, match=message):
        read(path, format)


@pytest.mark.parametrize("format", EXTENSIONS)
def test_a_truncated_file(tmp_path, format):
    path = write(tmp_path, format)
    path.write_bytes(path.read_bytes()[:-7])
    with pytest.raises(chess.DataError, match=path.name + PLACE):
        read(path, format)


def test_a_game_or_a_line_without_end_is_refused_early(tmp_path):
    (tmp_path / "long.vf").write_bytes(viriformat(games()[0])[:32] + b"\1" * (1 << 20))
    with pytest.raises(chess.DataError, match="byte 0: the game has no end"):
        read(tmp_path / "long.vf")
    with pytest.raises(chess.DataError, match="line 1: the line has more than"):
        list(chess.DataFile(tmp_path / "long.vf", "text").positions())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{START} | 12.0 | 1.0", "the score is '12.0'"),
        (f"{START} | 32768 | 1.0", "the score is '32768'"),
        (f"{START} | 1_0 | 1.0", "the score is '1_0'"),
        (f"{START} | 0 | 2", "the result is '2'"),
        (f"{START} | 0", "expected 'FEN | score | result'"),
        ("8/8/8/8/8/8/8/K6k1 w | 0 | 1", "8 ranks of 8 squares"),
        ("8/8/8/8/8/8/8/K7 w | 0 | 1", "exactly one king"),
    ],
)
def test_a_bad_line(tmp_path, line, cause):
    (tmp_path / "bad.txt").write_text(f"{START} | 0 | 1.0\n\n{line}\n")
    with pytest.raises(chess.DataError, match=f"bad.txt: line 3: .*{re.escape(cause)}"):
        read(tmp_path / "bad.txt")


def test_info_counts_the_invalid_records_and_the_rest(tmp_path, command):
    path = write(tmp_path, "bulletformat")
    records = np.fromfile(path, chess.RECORD)[:100]
    records["result"][[3, 50]] = 9
    path.write_bytes(records.tobytes() + b"tail")
    outcome = command("info", path, fails=True)
    assert re.search(r"positions +98\n", outcome.out)
    assert re.search(r"invalid records +3\n", outcome.out)
    assert sorted(map(int, re.findall(r"byte (\d+)", outcome.err))) == [96, 1600, 3200]


def test_mutated_weight_files(tmp_path):
    network, rng = chess.Network(chess.Architecture(hidden=1)), random.Random(0)
    chess.save_weights(network, path := tmp_path / "net.wgts")
    original, reported = path.read_bytes(), 0
    for _ in range(300):
        path.write_bytes(mutated(original[:60], rng) + original[60:])
        before = {name: values.copy() for name, values in chess.weights_of(network).items()}
        try:
            chess.load_weights(network, path)
        except chess.DataError as error:
            assert str(error).startswith(f"{path}: ")
            np.testing.assert_equal(chess.weights_of(network), before)
            reported += 1
    assert reported > 150


def test_a_weight_file_that_claims_a_huge_tensor(tmp_path):
    (tmp_path / "net.wgts").write_bytes(b"l0w\n" + struct.pack("<Q", 2**63))
    with pytest.raises(chess.DataError, match="byte 0: the file ends inside 'l0w'"):
        chess.read_weights(tmp_path / "net.wgts")
