"""Files from bullet, viridithas and Stockfish, against the values that they are known to hold."""

import hashlib

import numpy as np
import pytest

import treadle
from tests.chess.games import read
from treadle import chess, nn, optim
from treadle.nn import functional as F

ROWS = [0, 1, 2, 999]
BOARDS = [
    "r1bq1rk1/pp2bppp/2n2n2/2pp2B1/Q7/6P1/PPPNPPBP/R3K1NR",
    "r3k1nr/pppnppb1/6p1/q6p/2PP2b1/2N2N2/PP2BPPP/R1BQ1RK1",
    "r1bqr1k1/pp2bppp/2n2n2/2pp2B1/Q6P/6P1/PPPNPPB1/R3K1NR",
    "2k5/8/8/3Q4/7P/5P1K/p7/1q6",
]
CENTIPAWNS = {
    "test1": [-144.12, 117.56, -155.83, 27.64],
    "test2": [-337.54, 408.00, -351.14, -145.24],
}
MILLIONTHS = {
    "test1": [76774, 74681, 72971, 70547, 66731, 63402, 60424, 56950, 53758, 50686],
    "test2": [23243, 22754, 19199, 15469, 11523, 10759, 8646, 6950, 6469, 5297],
}
TEST2_FEATURES = chess.ChessBucketsMirrored([0] * 4 + [1] * 28)


class Second(nn.Module):
    def __init__(self):
        super().__init__()
        self.l0 = chess.FeatureLayer(TEST2_FEATURES, 128, factoriser=True)
        self.l1, self.l2, self.l3 = (chess.Affine(*n, 8) for n in [(128, 16), (30, 32), (32, 1)])

    def forward(self, boards):
        bucket = chess.material_bucket(boards, 8)
        hidden = F.pairwise_mul(F.crelu(self.l0(boards))).flatten(1)
        z, skip = self.l1(hidden, bucket).split([15, 1], dim=1)
        x = F.crelu(treadle.cat([z, z.square()], dim=1))
        return self.l3(F.screlu(self.l2(x, bucket)), bucket) + skip


def load(samples, name):
    network = chess.Network(chess.Architecture(hidden=32)) if name == "test1" else Second()
    chess.load_weights(network, samples / f"{name}.wgts")
    return network


def digest(data):
    return hashlib.sha256(data).hexdigest()


def kinds_of_moves(positions):
    """Ordinary, en passant, castling, promotion."""
    return np.bincount(positions["move"] >> 14).tolist()


@pytest.fixture(scope="module")
def records(samples):
    return np.concatenate(list(chess.DataFile(samples / "batch.bf").records()))


@pytest.fixture(scope="module")
def small(samples):
    return read(samples / "small.binpack")


def test_bulletformat(samples, records):
    assert len(records) == 16_273
    assert np.bincount(records["result"]).tolist() == [5188, 6005, 5080]
    scores = records["score"]
    assert (scores.min(), scores.max(), scores.sum()) == (-2000, 2000, 177_505)
    assert not records["spare"].any()
    assert [fen.split()[0] for fen in chess.fens(read(samples / "batch.bf")[ROWS])] == BOARDS
    assert records[ROWS][["score", "result", "king", "other_king"]].tolist() == [
        (-343, 0, 4, 6),
        (356, 2, 6, 4),
        (-332, 0, 4, 6),
        (-339, 1, 23, 2),
    ]


def test_buckets_and_targets(records):
    sizes = np.bincount(chess.material_bucket(chess.Boards(records), 8).numpy())
    assert sizes.tolist() == [2045, 2745, 2368, 1996, 1813, 2009, 1997, 1300]
    targets = chess.blended_target(chess.Boards(records[ROWS]), 0.2, 400).tolist()
    assert targets == pytest.approx([0.23829, 0.76711, 0.24292, 0.33997], abs=5e-6)


@pytest.mark.parametrize(
    ("features", "movers"),
    [
        (chess.Chess768(), [641, 392, 21, 343, 31, 291, 762]),
        (TEST2_FEATURES, [1414, 1167, 786, 1104, 792, 1060, 1533]),
    ],
)
def test_features_of_record_1000(records, features, movers):
    views = [movers, [313, 48, 429, 751, 423, 667, 322]]
    assert features(chess.Boards(records[999:1000])).tolist() == [[x + [-1] * 25 for x in views]]


def test_weight_files(samples):
    first, second = (chess.read_weights(samples / f"test{n}.wgts") for n in (1, 2))
    sizes = [[(name, len(values)) for name, values in file.items()] for file in (first, second)]
    assert sizes[0] == [("l0w", 24576), ("l0b", 32), ("l1w", 64), ("l1b", 1)]
    assert sizes[1] == [
        *[("l3w", 256), ("l2b", 256), ("l3b", 8), ("l2w", 7680), ("l0b", 128)],
        *[("l0f", 98304), ("l0w", 196608), ("l1b", 128), ("l1w", 16384)],
    ]
    values = [*first["l0w"][:2], *first["l1b"]]
    assert values == pytest.approx([0.07538384, -0.00849599, 0.09341783], abs=1e-8)


@pytest.mark.parametrize("name", CENTIPAWNS)
def test_evaluations(samples, records, name):
    outputs = load(samples, name)(chess.Boards(records[ROWS])).flatten()
    assert (400 * outputs).tolist() == pytest.approx(CENTIPAWNS[name], abs=0.006)


def test_usual_export_and_eval(samples, command, tmp_path):
    command("export", samples / "test1.wgts", "net.bin")
    data = (tmp_path / "net.bin").read_bytes()
    assert len(data) == 49_408 and data[49_346:] == (b"bullet" * 11)[:62]
    assert digest(data) == "071dafadb34ebbf61c3f9d01af7cb3c0fc1dea971243a50e20c22e0c6ef3edc6"
    for board, expected in zip(BOARDS, CENTIPAWNS["test1"]):
        printed = {command("eval", net, board).out for net in ("net.bin", samples / "test1.wgts")}
        assert [int(text) for text in printed] == [pytest.approx(expected, abs=10)]


def ten_losses(samples, folder, name, batch_size):
    network = load(samples, name)
    history = chess.train(
        network,
        chess.Batches(samples / "batch.bf", batch_size, shuffle=False),
        folder,
        chess.Plan(superbatches=1, batches_per_superbatch=10, lr=0.001, wdl=0.2),
        optimizer=optim.AdamW(network.parameters(), bias_correction=False, clip=(-1.98, 1.98)),
    )
    return 1e6 * np.array(history.losses)


@pytest.mark.parametrize("name", MILLIONTHS)
def test_ten_steps_give_bullets_losses(samples, tmp_path, name):
    assert ten_losses(samples, tmp_path, name, 16_384) == pytest.approx(MILLIONTHS[name], abs=1)


@pytest.mark.parametrize(("name", "ends"), [("test1", [76678, 50848]), ("test2", [23325, 5311])])
def test_ten_steps_on_the_whole_file(samples, tmp_path, name, ends):
    assert ten_losses(samples, tmp_path, name, 16_273)[[0, 9]] == pytest.approx(ends, abs=1)


def test_ten_steps_from_the_command_line(samples, command, tmp_path):
    options = "--out run --no-shuffle --superbatches 1 --batches-per-superbatch 10 --wdl 0.2"
    command("train", samples / "batch.bf", "--init", samples / "test1.wgts", *options.split())
    log = np.loadtxt(tmp_path / "run/net-1/log.txt", delimiter=",")
    assert log[:, :2].tolist() == [[1, batch] for batch in range(10)]
    assert 1e6 * log[:, 2] == pytest.approx(MILLIONTHS["test1"], abs=1)


def test_viriformat(samples, command, tmp_path):
    positions = read(samples / "test-vf.bin", "viriformat")
    signs = np.where(positions["mover"], -1, 1)
    scores, results = signs * positions["score"], signs * positions["result"] + 1
    assert (len(positions), scores.sum()) == (1093, 497_008)
    assert kinds_of_moves(positions)[1:] == [1, 8, 2]
    starts = np.flatnonzero(np.diff(positions["ply"], prepend=-9) != 1)
    assert np.diff([*starts, 1093]).tolist() == [168, 104, 68, 182, 120, 145, 108, 140, 58]
    assert results[starts].tolist() == [1, 2, 1, 2, 2, 2, 1, 2, 1]
    assert chess.fens(positions[ROWS]) == [
        "1brkrqbn/pp1p1ppp/1n2p3/1Q6/2p3PP/4P1N1/PPPP1P2/BRKBN1R1 b GBec - 0 5",
        "1brkrqbn/pp1p2pp/1n2pp2/1Q6/2p3PP/4P1N1/PPPP1P2/BRKBN1R1 w GBec - 0 6",
        "1brkrqbn/pp1p2pp/1n2pp2/1Q6/2p3PP/4P1N1/PPPPBP2/BRK1N1R1 b GBec - 1 6",
        "6k1/1R5p/P5p1/r7/2K5/8/8/8 w - - 6 57",
    ]
    assert [*map(chess.uci, positions["move"][ROWS])] == ["f7f6", "d1e2", "b8d6", "a6a7"]
    assert (scores[ROWS].tolist(), results[ROWS].tolist()) == ([72, 83, 53, 532], [1, 1, 1, 2])

    printed = command("convert", samples / "test-vf.bin", "kept.bf", "--from", "viriformat").out
    assert "wrote 706 positions" in printed and "dropped 387 of 1,093" in printed
    kept = (tmp_path / "kept.bf").read_bytes()
    assert digest(kept) == "2d3077e2a6dcb2365b03ba62957899fc9fea6d901162131310ff36afd6f3bf06"


def described(positions):
    rest = positions[["move", "score", "ply", "result"]].tolist()
    return [(fen, chess.uci(move), *x) for fen, (move, *x) in zip(chess.fens(positions), rest)]


def test_binpack(samples, small, command):
    with (samples / "small.binpack").open("rb") as file:
        assert file.read(8) == b"BINP" + (1_048_737).to_bytes(4, "little")
        assert len(file.read()) == 1_048_737
    lengths = np.diff([*np.flatnonzero(chess.game_starts(small)), len(small)])
    assert (len(small), len(lengths), np.sum(lengths == 1)) == (434_921, 4304, 39)
    assert (small["score"].sum(), np.sum(small["score"] == 32002)) == (413_711_924, 10_200)
    assert kinds_of_moves(small) == [427_423, 238, 6230, 1030]
    assert described(small[[*ROWS, -1]]) == [
        ("2kr3q/1ppn4/p2p1b1n/P2P1pNB/7P/4RP2/1PP3P1/1KB4Q b - - 0 17", "f5f4", -655, 33, -1),
        ("2kr3q/1ppn4/p2p1b1n/P2P2NB/5p1P/4RP2/1PP3P1/1KB4Q w - - 0 18", "e3e1", 779, 34, 1),
        ("2kr3q/1ppn4/p2p1b1n/P2P2NB/5p1P/5P2/1PP3P1/1KB1R2Q b - - 1 18", "f6e5", -767, 35, -1),
        ("rnbqkbnr/pppppppp/8/8/8/5N2/PPPPPPPP/RNBQKB1R b KQkq - 1 1", "b7b6", -62, 1, 0),
        ("8/8/8/8/p4Q2/8/1kp4K/8 w - - 24 55", "f4e5", 17, 108, 0),
    ]
    printed = command("info", samples / "small.binpack").out
    assert all(count in printed for count in ["434,921", "4,304", "10,200"])


def test_binpack_filter(small, tmp_path):
    assert small["score"][:10_000].sum() == 10_414_156
    chess.write(tmp_path / "first.binpack", [small[:10_000]])
    assert chess.convert(tmp_path / "first.binpack", tmp_path / "kept.bf").written == 5459
    kept = (tmp_path / "kept.bf").read_bytes()
    assert digest(kept) == "fdf74162d562c4948e9b48c186566fd7eb748adb81ca23725a4a856ca1892a6a"


def test_binpack_with_a_pinned_en_passant(samples):
    assert described(read(samples / "ep1.binpack")) == [
        ("1q5b/1r5k/4p2p/1b2P1pN/3p4/6PP/1nP3B1/1Q2B1K1 w - - 0 35", "c2c4", -201, 68, 0),
        ("1q5b/1r5k/4p2p/1b2P1pN/2Pp4/6PP/1n4B1/1Q2B1K1 b - - 0 35", "d4d3", 254, 69, 0),
        ("1q5b/1r5k/4p2p/1b2P1pN/2P5/3p2PP/1n4B1/1Q2B1K1 w - - 0 36", "g2b7", -220, 70, 0),
    ]


@pytest.mark.parametrize(
    ("name", "format", "through"),
    [
        ("batch.bf", "bulletformat", "text"),
        ("test-vf.bin", "viriformat", "viriformat"),
        ("ep1.binpack", "binpack", "plain"),
        ("small.binpack", "binpack", "viriformat"),
    ],
)
def test_files_are_written_again_byte_for_byte(samples, tmp_path, name, format, through):
    chess.convert(chess.DataFile(samples / name, format), tmp_path / "between", through)
    chess.convert(chess.DataFile(tmp_path / "between", through), tmp_path / "again", format)
    assert (tmp_path / "again").read_bytes() == (samples / name).read_bytes()
