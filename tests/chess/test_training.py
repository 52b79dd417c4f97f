"""Batches, runs and checkpoints, from Python and from the command line."""

import itertools
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import treadle
from benchmarks.measure import find_mpiexec
from tests.chess.games import expected_bytes, turns, write
from treadle import chess, nn, optim
from treadle.chess import Entry, schedules
from treadle.chess.encoding import encoder

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = ["--hidden", "8", "--batch-size", "100", "--batches-per-superbatch", "7"]
BUCKETED = ["--king-buckets", "0,1,1,1" + ",2" * 28, "--output-buckets", "4", "--layers", "5,3"]


@pytest.fixture
def data(tmp_path):
    return write(tmp_path, "bulletformat")


def drawn(batches, count):
    return np.concatenate(list(itertools.islice(batches, count))).view("S32")


def contents(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def test_unshuffled_batches_go_round_the_files(tmp_path, data):
    files = [data, write(tmp_path, "text", 10)]
    lap = np.frombuffer(data.read_bytes() + expected_bytes("bulletformat", 10), "S32")
    found = drawn(chess.Batches(files, 1000, shuffle=False, pool=1), 7)
    assert np.array_equal(found, np.resize(lap, 7000))


@pytest.mark.parametrize("format", ["bulletformat", "viriformat", "binpack", "plain"])
def test_each_lap_has_each_position_once_in_a_new_order(tmp_path, format):
    path = write(tmp_path, format)
    lap = np.concatenate(2 * list(chess.DataFile(path).records())).view("S32")
    first, second = drawn(chess.Batches([path, path], len(lap)), 2).reshape(2, -1)
    assert sorted(first) == sorted(second) == sorted(lap)
    assert np.mean(first == second) < 0.1 and np.mean(first == lap) < 0.1


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("before", [0, 1, 8, 13, 30])
def test_batches_go_on_from_their_state(tmp_path, data, shuffle, before):
    data.write_bytes(data.read_bytes() * 20)
    (text := tmp_path / "long.txt").write_bytes(expected_bytes("text") * 3)
    first, second = (chess.Batches([data, text], 2048, shuffle=shuffle, pool=4000) for _ in "12")
    list(itertools.islice(first, before))
    second.load_state_dict(first.state_dict())
    assert np.array_equal(drawn(first, 20), drawn(second, 20))


@pytest.mark.parametrize("format", ["bulletformat", "viriformat", "binpack"])
def test_a_truncated_file_is_found_before_training(tmp_path, format):
    path = write(tmp_path, format)
    data = path.read_bytes()
    path.write_bytes((data * ((3 << 20) // len(data)))[:-5])
    with pytest.raises(chess.DataError, match=rf"{path.name}: byte \d{{7}}"):
        chess.Batches(path)


def test_data_that_gives_nothing_is_named(tmp_path, command):
    (tmp_path / "empty.bf").touch()
    assert (
        "empty.bf: the file is empty"
        in command("train", "empty.bf", "--out", "run", fails=True).err
    )
    arguments = write(tmp_path, "viriformat").name, "--out", "run", "--filter", "min-ply=9999"
    assert "games.vf: no position passes" in command("train", *arguments, fails=True).err
    assert (
        "empty.bf: the file is empty" in command("convert", "empty.bf", "run.txt", fails=True).err
    )
    assert not list(tmp_path.glob("run*"))


@pytest.mark.parametrize("network", [[], BUCKETED], ids=["plain", "bucketed"])
def test_a_resumed_run_is_the_unbroken_one(tmp_path, data, command, network):
    options = [*SMALL, *network, "--lr-schedule", "step:0.5,2", "--warmup", 3, "--seed", 4]
    command("train", data, "--out", "whole", "--superbatches", 3, *options)
    command("train", data, "--out", "broken", "--superbatches", 1, *options)
    command("train", data, "--out", "broken", "--superbatches", 3, "--resume")
    assert contents(tmp_path / "whole/net-3") == contents(tmp_path / "broken/net-3")

    command("export", "whole/net-3", "net.bin")
    assert (tmp_path / "net.bin").read_bytes() == (
        tmp_path / "whole/net-3/quantised.bin"
    ).read_bytes()
    nets = [["whole/net-3"], ["whole/net-3/quantised.bin"], ["net.bin", *network]]
    assert len({command("eval", *net, turns()[9].board.fen()).out for net in nets}) == 1


def test_a_run_goes_on_from_bullets_checkpoint(tmp_path, data, command):
    options = ["--batch-size", len(turns()), "--batches-per-superbatch", 2, "--no-shuffle"]
    command("train", data, "--out", "whole", "--superbatches", 2, "--hidden", 8, *options)
    ours_only = shutil.ignore_patterns("treadle.json", "step.txt")
    shutil.copytree(tmp_path / "whole/net-1", tmp_path / "bullet/simple-1", ignore=ours_only)
    command("train", data, "--out", "bullet", "--superbatches", 2, "--resume", *options)
    command(
        "train", data, "--out", "new", "--superbatches", 1, "--init", "bullet/simple-1", *options
    )
    for name in "weights.bin", "momentum.bin", "velocity.bin":
        folders = "whole/net-2", "bullet/simple-2", "new/net-1"
        assert len({(tmp_path / x / "optimiser_state" / name).read_bytes() for x in folders}) == 1


def test_checkpoints_and_what_is_printed(tmp_path, data, command):
    options = ["--superbatches", 3, "--save-rate", 2, "--name", "my", "--validation", data]
    lines = command("train", data, "--out", "run", *SMALL, *options, "--threads", 1).out
    assert re.findall(r"superbatch (\d)/3  loss 0\.\d+  validation loss 0\.", lines) == [*"123"]
    names = sorted(folder.name for folder in (tmp_path / "run").iterdir())
    assert names == ["log.csv", "my-2", "my-3", "options.toml"]
    saved = [row["validation_loss"] for row in chess.read_log(tmp_path / "run")]
    assert [f"{loss:.6f}" for loss in saved] == re.findall(r"validation loss (\S+)", lines)
    files = contents(tmp_path / "run/my-2")
    assert re.findall(r"(\d),(\d),0\.\d+\n", files["log.txt"].decode()) == [
        ("2", x) for x in "0123456"
    ]
    weights = chess.read_weights(tmp_path / "run/my-2/optimiser_state/weights.bin")
    assert files["raw.bin"] == b"".join(weights[x].tobytes() for x in ["l0w", "l0b", "l1w", "l1b"])


def test_schedules_reach_the_step(tmp_path, data):
    network = nn.Module()
    network.bias = nn.Parameter(treadle.zeros(1))
    network.forward = lambda boards: network.bias
    plan = chess.Plan(
        2, 3, lr=schedules.warmup(schedules.drop(6, 2, 1), 3), wdl=schedules.ramp(0.5, 1)
    )
    history = chess.train(
        network,
        chess.Batches(data, 10),
        tmp_path / "run",
        plan,
        optimizer=optim.SGD(network.parameters()),
        loss=lambda output, boards, wdl: (wdl * output).sum(),
    )
    assert history.losses == [0, -0.5, -1.25, -5.5, -17.5, -29.5]


class Pawns(chess.FeatureSet):
    inputs = 128

    def index(self, boards):
        return (64 * boards.side + boards.square).where(boards.kind == 0, -1)


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.SparseLinear(Pawns.inputs, 4)
        self.head = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))

    def forward(self, boards):
        return self.head(self.table(Pawns()(boards)))


def test_any_module_features_and_optimizer_resume(tmp_path, data):
    for out, superbatches, seed in ("whole", 2, 0), ("broken", 1, 0), ("broken", 2, 1):
        treadle.manual_seed(seed)
        network = Own()
        options = {"optimizer": optim.Ranger(network.parameters()), "resume": True}
        plan = chess.Plan(superbatches, 8)
        chess.train(network, chess.Batches(data, 64), tmp_path / out, plan, **options)
    whole = contents(tmp_path / "whole/net-2")
    assert whole == contents(tmp_path / "broken/net-2")
    assert b"table.weight,16\n" in whole["optimiser_state/step.txt"]
    assert "optimiser_state/slow.bin" in whole


def test_a_wide_networks_rows_are_sorted_only_for_a_known_loss(data):
    network = chess.Network(chess.Architecture(256, king_buckets=(0, 1, 2, 3) * 8))
    records = next(chess.Batches(data, 500))
    plain = encoder(network, lambda *_: 0)(records).tolist()
    ordered = encoder(network, chess.sigmoid_loss())(records).tolist()
    assert plain == records.view("<i4").reshape(-1, 8).tolist()
    assert ordered != plain and sorted(ordered) == sorted(plain)


def test_overflow_costs_only_the_quantised_file(tmp_path, data):
    network = chess.Network(chess.Architecture(hidden=8))
    network.l1.w.detach()[0] = 2.5
    options = {"optimizer": optim.AdamW(network.parameters()), "layout": [Entry("l1w", "i8", 64)]}
    with pytest.warns(chess.ExportWarning, match=r"l1w does not fit i8 .* -2 to 1\.98"):
        chess.train(
            network, chess.Batches(data, 100), tmp_path / "run", chess.Plan(2, 1), **options
        )
    for _, folder in (checkpoints := chess.find_checkpoints(tmp_path / "run")):
        assert not (folder / "quantised.bin").exists()
        assert chess.read_weights(folder / "optimiser_state/weights.bin")["l1w"][0] > 2.4
    assert len(checkpoints) == 2


def test_the_default_optimizer_keeps_merged_weights_in_range(tmp_path, data):
    network = chess.Network(chess.Architecture(8, king_buckets=(0, 1) * 16, factoriser=True))
    chess.train(network, chess.Batches(data, 100), tmp_path / "run", chess.Plan(1, 1, lr=5))
    limits = {name: abs(values).max() for name, values in chess.weights_of(network).items()}
    assert limits == pytest.approx(
        {"l0w": 0.99, "l0f": 0.99, "l0b": 1.98, "l1w": 1.98, "l1b": 1.98}
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("convert games.bf games.bf", "games.bf: it exists already"),
        ("shuffle games.bf link.bf", "link.bf: it exists already"),
        ("export run/net-1 run/net-1/raw.bin", "raw.bin: it exists already"),
        ("train games.bf --out run", "net-1: it is from an earlier run"),
        ("train games.bf --out run --resume --hidden 9", "'l0b' has 8 values"),
        ("train games.bf --out games.bf --batch-size 10", "games.bf: File exists"),
        ("train games.bf --out new --init games.bf", "games.bf: the file ends at byte"),
        ("train games.bf --out new --pairwise --hidden 7", "needs an even width"),
        ("train games.bf --out new --qa 0", "qa and qb must be from 1"),
        ("train games.bf --out new --quantisation i8,f32", "2 entries, for 1 later"),
        ("train games.bf --out new --layers 4 --quantisation f32,i8", "cannot follow"),
        ("train games.bf --out new --quantisation i9:3", "not 'i9:3'"),
        ("train games.bf --out new --wdl-head --wdl 0.5", "--wdl does not go with"),
        ("train games.bf --out new --loss-power 0", "power must be positive"),
        ("train games.bf --out new --win-rate-curves 1,2,3,4", "needs --win-rate-model"),
        ("train games.bf --out new --filter skip=1", "leave some positions"),
        ("train games.bf --out new --filter skip-by-pieces=33:1", "up to 32"),
        ("split games.bf a.bf b.bf", "does not record games"),
        ("convert games.bf new.pgn", "read but not written"),
        ("plot run --out new.png", "log.csv: No such file"),
        ("eval run/net-1 missing.epd", "missing.epd: No such file"),
        ("train games.bf --out new --wdl 1.5", "wdl from 0 to 1"),
        ("train games.bf --out new --lr nan", "lr must be finite"),
        ("train games.bf --out new --lr-schedule step:0.1", "step:GAMMA,EVERY"),
        ("train games.bf --out new --king-buckets 0,1", "32 entries"),
        ("train games.bf --out new --king-buckets 0,1,x", "not 'x'"),
        ("train games.bf --out new --lr-schedule step:1e300,1", "overflows"),
        ("train games.bf --out new --layers 16x32", "whole numbers"),
        ("train games.bf --out new --hidden 0", "a layer must have from 1"),
        ("train games.bf --out new --name ../x", "must be a word"),
        ("convert games.bf new.bin", "give --to"),
        ("convert games.bf missing/new.bf", "missing/new.bf: No such file"),
        ("convert games.bf new.bf --filter ply=3", "min-ply"),
        ("info missing.bf", "missing.bf: No such file"),
        ("info run", "not a folder"),
        ("info run/net-1/raw.bin", "give --from"),
        ("info viri.binpack", "give --from"),
        ("eval run/net-1 8/8/8/8/8/8/8/8 w", "exactly one king"),
        ("eval run/net-1 k7/8/8/8/8/8/8/K7 black", "not w or b"),
    ],
)
def test_a_mistake_gives_one_line_and_changes_nothing(tmp_path, data, command, arguments, message):
    network = chess.Network(chess.Architecture(hidden=8))
    chess.save_checkpoint(
        tmp_path / "run/net-1", network, chess.bullet_adamw(network), [Entry("l0b")]
    )
    (tmp_path / "link.bf").symlink_to(data)
    (tmp_path / "viri.binpack").write_bytes(expected_bytes("viriformat", 5))
    before = contents(tmp_path)
    error = command(*arguments.split(), fails=True).err
    assert re.fullmatch(f"error: .*{re.escape(message)}.*\n", error)
    assert contents(tmp_path) == before


def test_filter_options(tmp_path, command):
    path = write(tmp_path, "viriformat")
    late = sum(turn.board.ply() >= 50 for turn in turns())
    assert f"wrote {len(turns()):,} " in command("shuffle", path, "all.bf", "--no-filter").out
    arguments = "--no-filter", "--filter", "min-ply=50"
    assert f"wrote {late:,} " in command("convert", path, "late.txt", *arguments).out


@pytest.mark.parametrize(
    "name", ["", "info", "convert", "shuffle", "split", "train", "plot", "export", "eval", "score"]
)
def test_help(command, name):
    assert command(*name.split(), "--help").out.startswith(f"Usage: treadle chess {name}")


def test_help_needs_no_extra():
    program = "import sys; sys.modules['numba'] = None; from treadle.cli import main; main()"
    helped, refused = (
        subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True)
        for words in (["--help"], ["chess", "train", "a.bf", "--out", "run"])
    )
    assert helped.returncode == 0 and "chess" in helped.stdout
    assert refused.stderr == "error: treadle.chess needs numba: pip install numba\n"


def launch(*each_ranks_options):
    if not (mpiexec := find_mpiexec()):
        pytest.skip("needs mpiexec, from the mpich package")
    program = [":", "-n", "1", Path(sys.executable).with_name("treadle"), "chess", "train"]
    words = [word for options in each_ranks_options for word in (*program, *options)]
    return subprocess.run([mpiexec, *words[1:]], capture_output=True, text=True, timeout=240)


def test_a_file_that_one_host_lacks_ends_the_job(data, command):
    result = launch([data, "--out", "run"], ["missing.bf", "--out", "run"])
    assert result.returncode and "error: missing.bf: No such file" in result.stderr


def test_ranks_share_each_batch_and_the_decoding(tmp_path, data, command):
    files = [data, *(write(tmp_path, format) for format in ("binpack", "viriformat", "text"))]
    options = [*files, *SMALL, "--batch-size", "901", "--superbatches", "2", "--pool", "2000"]
    options += ["--validation", data]
    alone = command("train", *options, "--out", "alone").out
    team = launch(*[[*options, "--out", "team"]] * 2).stdout
    losses = [[*map(float, re.findall(r"loss ([\d.]+)", out))] for out in (alone, team)]
    assert len(losses[0]) == 4 and losses[1] == pytest.approx(losses[0], abs=2e-6)
    first, second = (np.fromfile(tmp_path / x / "net-2/raw.bin", "<f4") for x in ("alone", "team"))
    assert second == pytest.approx(first, abs=1e-4)


@pytest.fixture
def example(capsys, monkeypatch):
    def figures(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        lines = re.findall(r"^([a-z][a-z ,-]+): +([\d.]+)", capsys.readouterr().out, re.MULTILINE)
        return {label: float(value) for label, value in lines}

    return figures


def test_a_network_beats_counting_pieces_on_other_games(samples, example):
    figures = example("chess_held_out.py", samples / "small.binpack")
    assert figures["network"] < 0.85 * figures["piece counts"]
    assert figures["exported network"] == pytest.approx(figures["network"], rel=0.02)
    assert figures["correlation"] > 0.999


def test_the_example_with_mixed_layers(tmp_path, data, example):
    figures = example("chess_layers.py", data, tmp_path / "run", "--batches", 2)
    stored = 2 * (3072 * 256 + 256) + 256 * 128 + 4 * (128 + 16 * 256 + 256 + 32 * 8 + 8)
    assert (tmp_path / "run/layers-2/quantised.bin").stat().st_size == -(-(8 + stored) // 64) * 64
    assert figures["mean difference from the floats"] < 10


def test_the_example_that_counts_material(command, example):
    example("chess_material.py", "net.bin", "--hidden", 32)
    for fen, centipawns in ("r3k3/8/8/8/8/8/4P3/3QK3 w", 500), ("4k3/8/8/8/8/8/4P3/4K3 b", -100):
        assert int(command("eval", "net.bin", fen).out) == pytest.approx(centipawns, abs=2)


def test_the_example_that_makes_games(command, example):
    if not (engine := shutil.which("stockfish") or shutil.which("/usr/games/stockfish")):
        pytest.skip("needs Stockfish")
    example("chess_selfplay.py", engine, "games.pgn", "--positions", 100, "--nodes", 50)
    summary = chess.summarise(chess.DataFile("games.pgn"))
    assert not summary.faults and summary.positions - summary.unscored >= 100
