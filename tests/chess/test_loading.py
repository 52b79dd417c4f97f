"""Networks that exist already: finding out what a file holds, and going on from it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import treadle
from tests.chess.games import turns, write
from tests.chess.test_networks import HALF_TABLE, exported
from treadle import chess, nn
from treadle.chess import Architecture, Entry

FEN = "4k3/8/8/8/8/8/4P3/3QK3 w - - 0 1"
RELEASED = Path(__file__).parent / "released"  # From version 0.1.0, trained on `games()`.


def save(folder, network, layout=None):
    layout = layout or chess.usual_layout(chess.weights_of(network))
    chess.save_checkpoint(folder, network, chess.bullet_adamw(network), layout)


def pad_with_zeros(path):
    data = path.read_bytes()
    end = data.index(b"bullet", len(data) - 64)
    path.write_bytes(data[:end].ljust(len(data), b"\0"))


@pytest.mark.parametrize(("hidden", "buckets"), [(256, 4), (384, 2), (768, 1), (5, 1), (32, 8)])
def test_sizes_are_found_and_said(tmp_path, command, hidden, buckets):
    exported(tmp_path / "net.bin", Architecture(hidden, output_buckets=buckets))
    found = command("eval", "net.bin", FEN)
    assert found.out == command("eval", "net.bin", FEN, "--output-buckets", buckets).out
    assert f"(768 -> {hidden}) x 2 -> 1, screlu, not mirrored, {buckets} output bucket" in found.err


@pytest.mark.parametrize("hidden", [32, 768])
def test_padding_may_be_zeros(tmp_path, command, hidden):
    exported(tmp_path / "net.bin", Architecture(hidden))
    expected = command("eval", "net.bin", FEN).out
    pad_with_zeros(tmp_path / "net.bin")
    assert command("eval", "net.bin", FEN).out == expected


@pytest.mark.parametrize(
    ("options", "choices"),
    [
        ({"hidden": 256, "output_buckets": 4}, ["--hidden 258 ", "256 --output-buckets 4"]),
        ({"hidden": 32, "wdl_head": True}, ["--output-buckets 3", "--wdl-head"]),
        ({"hidden": 32, "king_buckets": HALF_TABLE}, ["--king-buckets with a table of 5"]),
    ],
)
def test_a_size_that_does_not_tell_is_refused(tmp_path, command, options, choices):
    exported(tmp_path / "net.bin", Architecture(**options))
    pad_with_zeros(tmp_path / "net.bin")
    message = command("eval", "net.bin", FEN, fails=True).err
    assert all(choice in message for choice in choices)


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.l0, self.l1 = chess.FeatureLayer(chess.Chess768(), 8), chess.Affine(16, 1)


class Changed(chess.Network):
    def forward(self, boards):
        return -super().forward(boards)


@pytest.mark.parametrize("make", [Custom, lambda: Changed(Architecture(8))])
def test_a_custom_module_is_evaluated_only_once_described(tmp_path, command, make):
    save(tmp_path / "net-1", make())
    for net in "net-1", "net-1/quantised.bin", "net-1/raw.bin", "net-1/optimiser_state/weights.bin":
        assert "custom module" in command("eval", net, FEN, fails=True).err
        assert "assuming" in command("eval", net, FEN, "--hidden", 8).err


def test_a_custom_layout_is_not_read_as_the_usual_one(tmp_path, command):
    layout = [Entry("l0w", "i16", 181), *chess.usual_layout([])[1:]]
    save(tmp_path / "net-1", chess.Network(Architecture(8)), layout)
    assert "not the usual export" in command("eval", "net-1/quantised.bin", FEN, fails=True).err


@pytest.mark.parametrize("name", ["quantised.bin", "raw.bin", "renamed.bin"])
def test_a_run_starts_from_an_export(tmp_path, command, name):
    options = {"hidden": 32, "output_buckets": 2, "layers": (4,)}
    save(tmp_path / "net-1", exported(tmp_path / "expected.bin", Architecture(**options)))
    shutil.copy(tmp_path / "net-1" / name.replace("renamed", "raw"), tmp_path / name)
    run = "--lr", 0, "--superbatches", 1, "--batches-per-superbatch", 1, "--batch-size", 8
    data = write(tmp_path, "bulletformat")
    command("train", data, "--out", "run", "--init", name, "--layers", 4, *run)
    found = (tmp_path / "run/net-1/quantised.bin").read_bytes()
    assert found == (tmp_path / "expected.bin").read_bytes()


def test_an_export_can_be_given_a_factoriser_without_being_clipped(tmp_path):
    architecture = Architecture(8, king_buckets=HALF_TABLE, factoriser=True)
    network = chess.Network(architecture)
    for tensor in network.l0.w, network.l0.f:
        tensor.detach().uniform_(-0.98, 0.98)
    save(tmp_path / "net-1", network)
    export = shutil.copy(tmp_path / "net-1/quantised.bin", tmp_path)
    weights = chess.weights_of(chess.load_network(export, king_buckets=HALF_TABLE, factoriser=True))
    assert max(abs(weights[name]).max() for name in ("l0w", "l0f")) <= np.float32(0.99)
    assert chess.quantise(weights, chess.layout_of(architecture)) == Path(export).read_bytes()
    assert treadle.equal(chess.load_network(tmp_path / "net-1/raw.bin").l0.f, network.l0.f)


def test_ranger_does_not_halve_the_network_that_it_starts_from(tmp_path):
    chess.save_weights(network := chess.Network(Architecture(2)), tmp_path / "net.wgts")
    before, batches = network.l0.w.detach().clone(), chess.Batches(write(tmp_path, "text", 5), 8)
    options = {"init": tmp_path / "net.wgts", "optimizer": chess.bullet_ranger(network)}
    chess.train(network, batches, tmp_path / "run", chess.Plan(1, 7, lr=0), **options)
    assert treadle.equal(network.l0.w, before)


def test_a_file_of_positions(tmp_path, command):
    exported(tmp_path / "net.bin", Architecture(8))
    boards = [turn.board for turn in turns()[::300]]
    expected = "".join(command("eval", "net.bin", board.fen()).out for board in boards)
    for line in "{0}\n", '{1} bm e4; id "a|b";\r\n\r\n', "{0} | 3 | 1.0\n", '# c\n"{0}",12\n':
        (tmp_path / "a.epd").write_text("".join(line.format(x.fen(), x.epd()) for x in boards))
        assert command("eval", "net.bin", "a.epd").out == expected
    (tmp_path / "a.epd").write_text(f"{FEN}\n{FEN[2:]}\n")
    outcome = command("eval", "net.bin", "a.epd", fails=True)
    assert "a.epd: line 2: " in outcome.err and not outcome.out


def test_a_released_checkpoint_opens_and_resumes(tmp_path, command):
    shutil.copytree(RELEASED, tmp_path / "run")
    for net in "run/net-1", "run/net-1/quantised.bin":
        assert command("eval", net, FEN)[1:] == ("49\n", "")
    command("train", write(tmp_path, "viriformat"), "--out", "run", "--resume")
    losses = np.loadtxt(tmp_path / "run/net-2/log.txt", delimiter=",")[:, 2]
    released = [0.060922232, 0.061602615, 0.052592754, 0.059943706, 0.051918231]
    assert losses == pytest.approx(released, rel=1e-5)


def test_a_later_releases_checkpoint_is_refused(tmp_path, command):
    save(tmp_path / "net-1", chess.Network(Architecture(1)))
    (tmp_path / "net-1/treadle.json").write_text(json.dumps({"version": 99}))
    assert "needs a later release" in command("eval", "net-1", FEN, fails=True).err
