"""Features, schedules, export and integer evaluation, against their definitions."""

import math
import struct

import chess as python_chess
import numpy as np
import pytest

import treadle
from tests.chess.games import expected_bytes, turns
from treadle import chess
from treadle.chess import Architecture, Entry, schedules
from treadle.chess.boards import as_words
from treadle.chess.data.files import BULLETFORMAT

TABLE = [square * 7 % 5 for square in range(64)]
HALF_TABLE = tuple(TABLE[:32])


@pytest.fixture(scope="module")
def records():
    return np.frombuffer(expected_bytes("bulletformat"), chess.RECORD)[::5].copy()


def views(board):
    """For the mover and then the opponent: their king's square, and their Chess768 features."""
    for colour in board.turn, not board.turn:
        seen = board if colour else board.mirror()
        pieces = seen.piece_map().items()
        yield (
            seen.king(True),
            [384 * (not p.color) + 64 * (p.piece_type - 1) + at for at, p in pieces],
        )


def mirrored(king, feature):
    rank, file = divmod(king, 8)
    return 768 * TABLE[4 * rank + min(file, 7 - file)] + (feature ^ 7 if file >= 4 else feature)


@pytest.mark.parametrize(
    "wrap", [lambda function: function, treadle.compile], ids=["eager", "compiled"]
)
@pytest.mark.parametrize(
    ("features", "inputs", "definition"),
    [
        (chess.Chess768(), 768, lambda king, x: [x]),
        (chess.ChessBuckets(TABLE), 3840, lambda king, x: [768 * TABLE[king] + x]),
        (chess.ChessBucketsMirrored(HALF_TABLE), 3840, lambda king, x: [mirrored(king, x)]),
        (
            chess.Factorised(chess.ChessBucketsMirrored(HALF_TABLE)),
            4608,
            lambda king, x: [768 + mirrored(king, x), mirrored(king, x) % 768],
        ),
    ],
    ids=["plain", "bucketed", "mirrored", "factorised"],
)
def test_features(records, wrap, features, inputs, definition):
    found = wrap(lambda words: features(chess.Boards(words)))(as_words(records)).tolist()
    assert features.inputs == inputs
    for turn, both in zip(turns()[::5], found, strict=True):
        for (king, plain), active in zip(views(turn.board), both, strict=True):
            expected = [index for feature in plain for index in definition(king, feature)]
            assert sorted(active) == [-1] * (len(active) - len(expected)) + sorted(expected)


class Several(chess.FeatureSet):
    inputs = 2 * 768

    def __init__(self, join):
        self.join = join

    def index(self, boards):
        plain = chess.Chess768().index(boards)
        return self.join([plain, plain + 768])


@pytest.mark.parametrize(
    "join",
    [
        lambda parts: treadle.cat(parts, dim=2),
        lambda parts: treadle.stack(parts, dim=3),
        lambda parts: treadle.stack(parts, dim=3).flatten(2),
    ],
)
def test_a_piece_may_have_several_features(records, join):
    found = Several(join)(chess.Boards(records)).tolist()
    for turn, both in zip(turns()[::5], found, strict=True):
        for (_, plain), active in zip(views(turn.board), both):
            assert sorted(x for x in active if x >= 0) == sorted(plain + [768 + x for x in plain])


def test_attacks_are_python_chesss(records):
    attacks = chess.Boards(records).attacks
    origins = chess.Boards(records).square.unsqueeze(-1)
    columns = np.stack(np.broadcast_arrays(*(x.numpy() for x in (origins, *attacks))), axis=-1)
    for turn, both in zip(turns()[::5], columns, strict=True):
        for colour, found in zip([turn.board.turn, not turn.board.turn], both):
            seen = turn.board if colour else turn.board.mirror()
            assert sorted(found[found[..., -1] == 1].tolist()) == sorted(
                [origin, target, piece.piece_type - 1, not piece.color, 1]
                for origin in seen.piece_map()
                for target in seen.attacks(origin)
                if (piece := seen.piece_at(target))
            )


def test_threats_are_numbered_as_in_nnue_pytorch(records):
    numbers, targets = {}, {"p": "nr", "n": "pnbrq", "b": "pnbr", "r": "pnbr", "q": "pnbrq"}
    for attacker in "PNBRQpnbrq":
        routes = []
        for origin in range(8, 56) if attacker in "Pp" else range(64):
            alone = python_chess.BaseBoard(None)
            alone.set_piece_at(origin, python_chess.Piece.from_symbol(attacker))
            routes += [(origin, target) for target in alone.attacks(origin)]
        for target in targets[attacker.lower()].upper() + targets[attacker.lower()]:
            for route in routes:
                numbers[attacker, target, *route] = len(numbers)
    threats = chess.Threats()
    assert len(numbers) == threats.inputs
    found = treadle.compile(lambda words: threats(chess.Boards(words)))(as_words(records)).tolist()
    for turn, both in zip(turns()[::5], found, strict=True):
        for colour, active in zip([turn.board.turn, not turn.board.turn], both):
            seen = turn.board if colour else turn.board.mirror()
            if seen.king(True) % 8 >= 4:
                seen = seen.transform(python_chess.flip_horizontal)
            symbols = {at: piece.symbol() for at, piece in seen.piece_map().items()}
            keys = [(symbols[a], symbols.get(b), a, b) for a in symbols for b in seen.attacks(a)]
            assert sorted(x for x in active if x >= 0) == sorted(
                numbers[key]
                for key in keys
                if key in numbers and (key[0].lower() != key[1].lower() or key[2] > key[3])
            )


def test_listed_threats_are_the_same_however_many(records):
    crowded = chess.from_fens("k7/1NBNBN2/1QnQnQ2/1nQnQn2/1QnQnQ2/1NbNbN2/1QrQrQ2/7K w")
    threats = chess.Threats()
    for some, slots in (records, 64), (BULLETFORMAT.pack(crowded), 128):
        listed = threats(chess.Boards(threats.listed_after(some))).numpy()
        expected = np.sort(threats(chess.Boards(some)).numpy())
        assert listed.shape[2] == slots and (expected[..., :-slots] == -1).all()
        assert np.array_equal(np.sort(listed), expected[..., -slots:])


def test_losses(records):
    boards, output = chess.Boards(records), treadle.linspace(-3, 3, len(records)).unsqueeze(1)
    x, score, points = output.numpy().ravel(), records["score"] * 1.0, records["result"] / 2

    def rate(score, offset, scaling):
        halves = (np.tanh((sign * score - offset) / scaling / 2) * sign for sign in (1, -1))
        return 0.5 + sum(halves) / 4

    errors = rate(600 * x, 270, 340) - (0.3 * points + 0.7 * rate(score, 270, 380))
    found = chess.win_rate_loss(600, power=2.5)(output, boards, 0.3).item()
    assert found == pytest.approx(np.mean(abs(errors) ** 2.5), rel=1e-5)
    found = chess.sigmoid_loss(power=2.6)(output, boards, 1).item()
    assert found == pytest.approx(np.mean(abs(rate(x, 0, 1) - points) ** 2.6), rel=1e-5)
    logits = treadle.tensor([0.2, 0.3, 0.5]).log().expand(len(records), 3)
    expected = -np.log([0.2, 0.3, 0.5])[records["result"]].mean()
    assert chess.result_loss(logits, boards, 0).item() == pytest.approx(expected, rel=1e-5)


def test_targets(records):
    boards, score, points = chess.Boards(records), records["score"] * 1.0, records["result"] / 2

    def sigmoid(x):
        return (1 + np.tanh(x / 2)) / 2

    rate = (1 + sigmoid((score - 270) / 380) - sigmoid((-score - 270) / 380)) / 2
    for options, expected in ({"scale": 200}, sigmoid(score / 200)), ({"win_rate": True}, rate):
        target = chess.blended_target(boards, 0.3, **options).numpy()
        assert target == pytest.approx(0.3 * points + 0.7 * expected, abs=1e-6)
    assert np.array_equal(chess.result_target(boards).numpy(), np.eye(3)[records["result"]])
    buckets = [(len(turn.board.piece_map()) - 2) // 11 for turn in turns()[::5]]
    assert chess.material_bucket(boards, 3).tolist() == buckets


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (0.5, [0.5] * 5),
        (schedules.drop(1, 0.1, after=2), [1, 1, 0.1, 0.1, 0.1]),
        (schedules.step(1, 0.5, every=2), [1, 1, 0.5, 0.5, 0.25]),
        (schedules.linear(1, 0.2, until=4), [0.8, 0.6, 0.4, 0.2, 0.2]),
        (schedules.linear(1, 0), [0.8, 0.6, 0.4, 0.2, 0]),
        (schedules.cosine(1, 0, until=3), [0.75, 0.25, 0, 0, 0]),
        (schedules.exponential(16, 1, until=4), [8, 4, 2, 1, 1]),
        (schedules.ramp(0, 1), [0, 0.25, 0.5, 0.75, 1]),
        (schedules.warmup(1, 4), [0.25, 1, 1, 1, 1]),
        (schedules.sequence(schedules.ramp(0, 1), schedules.ramp(4, 2), 2), [0, 1, 4, 3, 2]),
    ],
)
def test_schedules(schedule, values):
    found = [schedules.value_at(schedule, schedules.Moment(n, 0, 5)) for n in range(1, 6)]
    assert found == pytest.approx(values)


def test_warmup_is_a_hyperbola():
    rates = [schedules.warmup(12, 4)(schedules.Moment(1, batch)) for batch in range(6)]
    assert rates == [3, 4, 6, 12, 12, 12]


def quantised(values, *arguments, **options):
    weights = {"w": np.float32(values), "f": np.float32([0.1])}
    return Entry("w", *arguments, **options).quantised(weights).tolist()


def test_rounding():
    assert quantised([0.999, -0.999], "i8", 64) == [64, -64]
    assert quantised([0.999, -0.999], "i8", 64, round=False) == [63, -63]
    assert quantised([0.5, 1.5, 2.5, -0.5, -2.5, 0.49999997], "i16") == [1, 2, 3, -1, -3, 0]
    assert quantised([1 + 2**-23], "i32", 2**24 + 1) == [2**24 + 3]  # Beyond float32.


def test_a_factoriser_is_merged_before_rounding():
    assert quantised([0.1], "i8", 64, transforms=[chess.add_factoriser("f")]) == [13]
    rows = np.repeat([0.1, 0.1, 0.2], 768)
    assert quantised(rows, "i8", 64, transforms=[chess.merge_factorised]) == [13] * 768 + [19] * 768


@pytest.mark.parametrize("value", [2.5, 127.5 / 64, -2.01, math.nan, math.inf])
def test_overflow_names_the_tensor_and_the_range(value):
    with pytest.raises(chess.QuantisationError, match=r"w does not fit i8 .* -2 to 1\.98"):
        quantised([0, value], "i8", 64)


def test_a_layout_is_written_in_order_and_read_back(tmp_path):
    weights = {"w": np.arange(6, dtype=np.float32).reshape(3, 2), "b": np.float32([0.25])}
    layout = [
        b"NET",
        Entry("b"),
        Entry("w", "i8", 2, transforms=[chess.transpose]),
        Entry("b", "i32", 8),
    ]
    chess.write_quantised(path := tmp_path / "net.bin", weights, layout)
    expected = b"NET" + struct.pack("<f6bi", 0.25, 0, 4, 8, 2, 6, 10, 2)
    assert path.read_bytes() == (expected + b"bullet" * 8)[:64]
    assert chess.read_quantised(path, layout, weights)["w"].tolist() == [[0, 4, 8], [2, 6, 10]]
    with pytest.raises(chess.DataError, match="byte 0: expected b'TEN'"):
        chess.read_quantised(path, [b"TEN", *layout[1:]], weights)
    assert chess.quantise({}, [bytes(64)]) == bytes(64)


def exported(path, architecture):
    treadle.manual_seed(0)
    network = chess.Network(architecture)
    for tensor in network.parameters():  # Values that quantise exactly, so only division rounds.
        steps = 255 if any(tensor is x for x in network.l0.parameters()) else 64
        tensor.detach().copy_((0.1 * treadle.randn(tensor.shape) * steps).round() / steps)
    weights = chess.weights_of(network)
    chess.write_quantised(path, weights, chess.layout_of(architecture))
    return network


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation": "crelu", "scale": 600},
        {"activation": "relu", "king_buckets": tuple(TABLE)},
        {"activation": "sqrrelu", "output_buckets": 3},
        {"king_buckets": HALF_TABLE, "factoriser": True, "output_buckets": 8, "layers": (16, 32)},
        {"activation": "crelu", "layers": (15,)},
        {"pairwise": True, "output_buckets": 2, "layers": (16, 32)},
        {"pairwise": True, "qa": 510, "qb": 128},
        {"threats": True},
        {"quantisation": ("f32",)},
        {"wdl_head": True, "output_buckets": 2},
        {
            "activation": "relu",
            "scale": 1000,
            "layers": (16, 16),
            "qa": 4080,
            "quantisation": ("i8", "i16:128", "i32:256"),
        },
        {
            "activation": "crelu",
            "scale": 1000,
            "layers": (16, 16),
            "qa": 4080,
            "quantisation": ("i16", "i8", "f32"),
        },
    ],
)
def test_integer_evaluation_tracks_the_float_network(tmp_path, records, options):
    architecture, boards = Architecture(hidden=24, **options), chess.Boards(records)
    network = exported(path := tmp_path / "net.bin", architecture)
    assert chess.load_network(path, **options).architecture == architecture
    expected = architecture.scale * network(boards).detach().numpy()
    assert expected.std() > 5
    found = chess.IntegerNetwork.load(path, architecture).outputs(boards)
    assert found == pytest.approx(expected, abs=1.1)


def test_integer_evaluation_is_an_engines(tmp_path, command):
    architecture = Architecture(hidden=8, king_buckets=HALF_TABLE, output_buckets=8)
    exported(tmp_path / "net.bin", architecture)
    numbers = np.fromfile(tmp_path / "net.bin", "<i2").astype(int)
    table, bias, outputs, output_biases = np.split(numbers, np.cumsum([3840 * 8, 8, 8 * 16]))
    options = ["--king-buckets", ",".join(map(str, HALF_TABLE)), "--output-buckets", 8]
    for board, *_ in turns()[::100]:
        rows = [[mirrored(king, x) for x in features] for king, features in views(board)]
        sums = (bias + table.reshape(-1, 8)[rows].sum(axis=1)).ravel()
        bucket = (len(board.piece_map()) - 2) // 4
        total = sums.clip(0, 255) ** 2 @ outputs.reshape(8, 16)[bucket]
        expected = int((int(total / 255) + output_biases[bucket]) * 400 / (255 * 64))
        assert int(command("eval", "net.bin", board.fen(), *options).out) == expected


@pytest.mark.parametrize(
    "change", [lambda x: x[:-100], lambda x: x + b"!", lambda x: x[:-1] + b"!"]
)
def test_a_damaged_export_is_refused(tmp_path, command, change):
    exported(path := tmp_path / "net.bin", Architecture(hidden=8))
    path.write_bytes(change(path.read_bytes()))
    message = command("eval", "net.bin", turns()[0].board.fen(), fails=True).err
    assert message.startswith("error: net.bin: ") and "byte" in message


def test_a_compiled_network_can_skip_its_python(records):
    options = {"king_buckets": HALF_TABLE, "output_buckets": 2, "layers": (2,), "threats": True}
    network, words = chess.Network(Architecture(2, pairwise=True, **options)), as_words(records)
    compiled = treadle.compile(lambda x: network(chess.Boards(x)), fullgraph=True)
    with treadle.no_grad():
        expected = network(chess.Boards(words)).numpy()
        assert compiled(words).numpy() == pytest.approx(expected, abs=1e-5)
