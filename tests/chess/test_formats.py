"""Every format against games from python-chess. None of this needs the samples."""

import collections
import itertools
import tracemalloc

import numpy as np
import pytest

from tests.chess import games
from tests.chess.games import EXTENSIONS, expected_bytes, read, turns, write
from treadle import chess
from treadle.chess.data.shuffling import shuffled

GAME_FORMATS = ["viriformat", "binpack", "plain"]
FORMATS_WITH_REFERENCE = [format for format in EXTENSIONS if format != "binpack"]
START = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR"


def test_the_games_have_every_kind_of_move():
    boards_and_moves = [turn[:2] for turn in turns()]
    assert {move.promotion for _, move in boards_and_moves} == {None, 2, 3, 4, 5}
    assert {move.uci() for board, move in boards_and_moves if board.is_castling(move)} == {
        *["e1g1", "e1c1", "e8g8", "e8c8"]
    }
    assert any(board.is_en_passant(move) for board, move in boards_and_moves)
    assert any(
        x.has_pseudo_legal_en_passant() > x.has_legal_en_passant() for x, _ in boards_and_moves
    )


@pytest.mark.parametrize("target", FORMATS_WITH_REFERENCE)
@pytest.mark.parametrize("source", GAME_FORMATS)
def test_games_convert_to_every_format(tmp_path, source, target):
    chess.convert(write(tmp_path, source), tmp_path / "new", target, filter=False)
    assert (tmp_path / "new").read_bytes() == expected_bytes(target)


@pytest.mark.parametrize("target", ["bulletformat", "marlinformat", "text"])
@pytest.mark.parametrize("source", ["marlinformat", "text"])
def test_single_positions_convert(tmp_path, source, target):
    chess.convert(chess.DataFile(write(tmp_path, source), source), tmp_path / "new", target)
    assert (tmp_path / "new").read_bytes() == expected_bytes(target)


@pytest.mark.parametrize("through", ["marlinformat", "text", "binpack", "plain"])
def test_bulletformat_survives_formats_that_need_no_move(tmp_path, through):
    chess.convert(write(tmp_path, "bulletformat"), tmp_path / "between", through)
    chess.write(tmp_path / "again.bf", chess.read(tmp_path / "between", through))
    assert (tmp_path / "again.bf").read_bytes() == expected_bytes("bulletformat")


@pytest.mark.parametrize("target", ["bulletformat", "marlinformat", "viriformat"])
def test_chess960(tmp_path, target):
    castlings = [move for board, move, *_ in turns(chess960=True) if board.is_castling(move)]
    assert len({move.uci() for move in castlings}) > 10
    source = write(tmp_path, "viriformat", chess960=True)
    chess.convert(source, tmp_path / "new", target, filter=False)
    assert (tmp_path / "new").read_bytes() == expected_bytes(target, chess960=True)


@pytest.mark.parametrize("style", [{"shredder": True}, {}], ids=["Shredder-FEN", "X-FEN"])
def test_chess960_fens(tmp_path, style):
    positions = read(write(tmp_path, "viriformat", chess960=True))
    parsed = chess.from_fens(*(turn.board.fen(**style) for turn in turns(chess960=True)))
    assert np.array_equal(parsed["castling"], positions["castling"])
    assert np.array_equal(chess.from_fens(*chess.fens(positions)), parsed)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("viriformat", "binpack", "binpack has no Chess960"),
        ("viriformat", "plain", "plain has no Chess960"),
        ("bulletformat", "viriformat", "needs the move"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(tmp_path, source, target, message):
    path = write(tmp_path, source, chess960=True)
    with pytest.raises(chess.DataError, match=message):
        chess.convert(path, tmp_path / "new", target)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("format", ["viriformat", "binpack"])
def test_games_are_joined_across_blocks(tmp_path, format):
    path = write(tmp_path, format)
    chess.write(tmp_path / "again", np.array_split(read(path), 700), format)
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("format", ["bulletformat", "viriformat", "binpack"])
def test_a_long_file_is_read_in_spans(tmp_path, format):
    block = read(write(tmp_path, format))
    copies = 200 if format != "bulletformat" else 40
    chess.write(tmp_path / "long", itertools.repeat(block, copies), format)
    file = chess.DataFile(tmp_path / "long", format)
    assert len(file.spans()) > 1
    for spans in file.spans(), [None]:
        scores = [positions["score"] for span in spans for positions in file.positions(span)]
        assert np.array_equal(np.concatenate(scores), np.tile(block["score"], copies))


@pytest.mark.parametrize("format", EXTENSIONS)
def test_no_positions_make_an_empty_file(tmp_path, format):
    chess.write(tmp_path / "empty", [], format)
    assert not (tmp_path / "empty").read_bytes() and not len(read(tmp_path / "empty", format))


def test_the_lowest_score_keeps_its_sign(tmp_path):
    (tmp_path / "in.txt").write_text(f"{START} b | -32768 | 0")
    (records,) = chess.DataFile(tmp_path / "in.txt").records()
    assert records[["score", "result"]].tolist() == [(32767, 2)]


def is_quiet(turn):
    return not (turn.board.is_check() or turn.board.is_capture(turn.move) or turn.move.promotion)


@pytest.mark.parametrize(
    ("filter", "keeps"),
    [
        (
            chess.VIRIFORMAT_FILTER,
            lambda x: (
                is_quiet(x)
                and x.board.ply() >= 16
                and abs(x.score) < 31339
                and len(x.board.piece_map()) >= 4
            ),
        ),
        (
            chess.BINPACK_FILTER,
            lambda x: (
                is_quiet(x)
                and x.board.ply() >= 16
                and abs(x.score) <= 10000
                and not x.board.is_castling(x.move)
            ),
        ),
        (
            chess.Filter(max_contradiction=100),
            lambda x: x.score * x.result >= -100 if x.result else abs(x.score) <= 100,
        ),
        (
            chess.Filter(min_pieces=20),
            lambda x: len(x.board.piece_map()) >= 20,
        ),
    ],
)
def test_filters(tmp_path, filter, keeps):
    file = chess.DataFile(write(tmp_path, "viriformat"), filter=filter)
    tally = chess.convert(file, tmp_path / "kept.bf")
    kept = [games.bulletformat(turn) for turn in turns() if keeps(turn)]
    assert (tmp_path / "kept.bf").read_bytes() == b"".join(kept)
    assert 0 < tally.dropped == len(turns()) - len(kept)


@pytest.mark.parametrize("format", ["text", "plain"])
@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: "\n" + text.replace("\n", " \n\t\n"),
        lambda text: text.rstrip(),
        lambda text: (
            text.replace("score ", "Score: ").replace("ply ", "PLY=").replace(" b ", " B ")
        ),
        lambda text: text.replace(" | ", "|").replace("score ", "score\t "),
        lambda text: (
            text.replace("| 1.0", "| 1-0").replace("| 0.0", "| 0-1").replace("| 0.5", "| 1/2-1/2")
        ),
        lambda text: (
            text.replace("| 1.0", "| 1").replace("| 0.0", "| [0.0]").replace("| 0.5", "| 1/2")
        ),
        lambda text: text.replace(".0\n", ".0 | e2e4\n").replace("\ne\n", "\ndepth 9\ne\n"),
    ],
)
def test_untidy_text_reads_like_clean_text(tmp_path, format, change):
    path = write(tmp_path, format, 10)
    clean = read(path)
    path.write_bytes(change(path.read_text()).encode())
    assert np.array_equal(read(path), clean)


@pytest.mark.parametrize("rest", ["b", "b HAha", "b X zz - -", "b - e3 0 1", "b - - 0 1 c9 x"])
def test_text_needs_only_two_fields_of_a_fen(tmp_path, rest):
    (tmp_path / "in.txt").write_text(f"{START} {rest} | +12 | 1")
    assert read(tmp_path / "in.txt")[["mover", "score", "result"]].tolist() == [(1, -12, -1)]


def test_the_side_to_move_is_read_in_either_case_and_not_guessed(tmp_path):
    (tmp_path / "in.txt").write_text(f"{START} B - - 0 1 | 12 | 1\n{START} W | 12 | 1")
    assert read(tmp_path / "in.txt")[["mover", "score"]].tolist() == [(1, -12), (0, 12)]
    for side in "black", "-", "KQkq":
        (tmp_path / "in.txt").write_text(f"{START} {side} - 0 1 | 12 | 1")
        with pytest.raises(chess.DataError, match="line 1: the side to move"):
            read(tmp_path / "in.txt")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("score", "scor", "no line 'score ...', and line 3 has an unknown key"),
        ("\ne\n", "\n", "line 6: the position has a second 'fen'"),
    ],
)
def test_plain_does_not_take_a_value_from_another_position(tmp_path, old, new, cause):
    record = games.plain(turns()[0]).decode()
    (tmp_path / "in.plain").write_text(record.replace(old, new) + record)
    with pytest.raises(chess.DataError, match=cause):
        read(tmp_path / "in.plain")


def test_plain_takes_keys_in_any_order_and_keeps_missing_ones(tmp_path):
    text = f"result 1\nply 40\nscore 5\nmove e2e4\nfen {START} w KQkq - 0 1\ne\nmove g1f3\ne\n"
    (tmp_path / "in.plain").write_text(text)
    positions = read(tmp_path / "in.plain")
    assert positions[["score", "ply", "result"]].tolist() == [(5, 40, 1)] * 2
    assert [*map(chess.uci, positions["move"])] == ["e2e4", "g1f3"]


@pytest.mark.parametrize("format", ["bulletformat", "text"])
@pytest.mark.parametrize("memory", [20_000, 1 << 20])
def test_shuffle_keeps_every_position(tmp_path, format, memory):
    path = write(tmp_path, format)
    for name in "first", "second":
        chess.shuffle([path, path], tmp_path / name, format, seed=1, memory=memory)
    before, after = (
        [text.splitlines(), np.frombuffer(text, "S32", len(text) // 32).tolist()][format != "text"]
        for text in (2 * path.read_bytes(), (tmp_path / "first").read_bytes())
    )
    assert before != after and sorted(before) == sorted(after)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    assert len(list(tmp_path.iterdir())) == 3


def test_shuffle_is_uniform_through_piles_of_piles(tmp_path):
    rng, items = np.random.default_rng(0), [np.arange(3), np.arange(3, 4)]
    orders = collections.Counter(
        tuple(np.concatenate(list(shuffled(items, rng, 1, tmp_path)))) for _ in range(720)
    )
    assert len(orders) == 24
    assert sum((count - 30) ** 2 / 30 for count in orders.values()) < 49.7  # Chi-square's 99.9%.


def test_shuffle_stays_within_its_memory(tmp_path):
    path = write(tmp_path, "bulletformat")
    path.write_bytes(path.read_bytes() * 500)
    next(chess.DataFile(path).records())  # Loads the native code.
    tracemalloc.start()
    try:
        chess.shuffle(path, tmp_path / "new.bf", memory=2 << 20)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6 << 20 < path.stat().st_size / 4
