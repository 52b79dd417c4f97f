"""Today's networks from the command line, files of options, and a run's record."""

import re
import tomllib
import warnings

import pytest

from tests.chess.games import turns, write
from tests.chess.test_training import SMALL, contents
from treadle import chess
from treadle.cli.chess.tables import king_buckets

RANKS = "0, 0, 1, 1,\n" + "2, 2, 2, 2,\n" * 7


@pytest.mark.parametrize(
    "options",
    [
        "--pairwise --layers 4,4 --output-buckets 2 --qa 1020 --quantisation i8:128,i16:512,f32 "
        "--optimiser ranger --win-rate-model --loss-power 2.5 --wdl-schedule linear:0.7",
        "--threats --wdl-head --hidden 2 --qb 256 --filter skip=0.5",
    ],
    ids=["layers", "threats"],
)
def test_a_run_is_exported_scored_and_repeated_from_its_options(tmp_path, command, options):
    data = write(tmp_path, "bulletformat")
    run = [*SMALL, *options.split(), "--superbatches", 2, "--validation", data, "--lr", 0.01]
    command("train", data, "--out", "run", *run)
    command("train", "--config", "run/options.toml", "--out", "again")
    assert contents(tmp_path / "run/net-2") == contents(tmp_path / "again/net-2")

    command("export", "run/net-2", "net.bin")
    assert (tmp_path / "net.bin").read_bytes() == contents(tmp_path / "run/net-2")["quantised.bin"]
    fen = turns()[9].board.fen()
    evaluation = command("eval", "run/net-2/quantised.bin", fen).out
    chances = [float(x) for x in re.findall(r"0\.\d+", evaluation)]
    assert sum(chances) == pytest.approx(int("--wdl-head" in options), abs=0.002)

    floats, integers = map(
        float, re.findall(r"loss +(\S+)", command("score", "run/net-2", data).out)
    )
    assert floats == pytest.approx(chess.read_log("run")[-1]["validation_loss"], abs=2e-6)
    assert integers == pytest.approx(floats, rel=0.02)


def test_weights_are_clipped_to_what_their_type_holds():
    network = chess.Network(chess.Architecture(2, layers=(2,), quantisation=("i8:128", "f32")))
    (group,) = (
        x for x in chess.bullet_adamw(network).param_groups if x["params"][0] is network.l1.w
    )
    assert group["clip"] == (-127 / 128, 127 / 128)


def test_the_command_line_comes_before_the_file_and_the_log_goes_on(tmp_path, command):
    write(tmp_path, "bulletformat")
    (tmp_path / "my.toml").write_text(
        'data = "games.bf"\nout = "run"\nhidden = 4\nlayers = [3, 2]\nbatch_size = 8\n'
        "batches-per-superbatch = 1\nsuperbatches = 2\nshuffle = false\n"
    )
    command("train", "--config", "my.toml", "--hidden", 2)
    (tmp_path / "run/net-2").rename(tmp_path / "lost")
    command("train", "games.bf", "--out", "run", "--resume", "--superbatches", 3)
    written = tomllib.loads((tmp_path / "run/options.toml").read_text())
    assert [written[x] for x in ("hidden", "layers", "shuffle")] == [2, [3, 2], False]
    assert [row["superbatch"] for row in chess.read_log("run")] == [1, 2, 3]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hiden = 4", "there is no option 'hiden'"),
        ("hidden = 4.5", "hidden: "),
        ("batch-size = 0", "batch-size: "),
        ("[network]", "there is no option 'network'"),
        ("hidden = ", "line 1"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, command, line, message):
    (tmp_path / "my.toml").write_text(line + "\n")
    error = command("train", "--config", "my.toml", fails=True).err
    assert error.startswith("error: my.toml: ") and message in error


def test_runs_are_plotted_side_by_side(tmp_path, command):
    for name, rows in ("first", "1,0.5,0.6\n2,0.4,0.5\n"), ("_second", "1,0.3,\n"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "log.csv").write_text("superbatch,loss,validation_loss\n" + rows)
    command("plot", "first", "_second", "--out", "runs.svg")
    picture = (tmp_path / "runs.svg").read_text()
    assert all(text in picture for text in ("first", "_second", "validation loss"))


@pytest.mark.parametrize(
    "form",
    [
        "#[rustfmt::skip]\nconst LAYOUT: [usize; 32] = [ // a = 1\n%s];",
        "static const int buckets[32] = { /* rank 1,\n 2 */ %s};",
        "constexpr std::array<u8, 32> Buckets{{%s}};",
        "int[] table = new int[32] {%s};",
        "&[%s]",
    ],
)
def test_a_table_pasted_from_source(tmp_path, form):
    (tmp_path / "table").write_text(text := form % RANKS)
    assert king_buckets(text) == king_buckets(str(tmp_path / "table")) == (0, 0, 1, 1, *[2] * 28)


def test_a_symmetric_table_gets_a_hint():
    for table in [0, 0, 1, 1, 1, 1, 0, 0] * 8, [0, 0, 1, 1, 3, 3, 2, 2] * 8:
        with pytest.warns(match="mirror.*: 0,0,1,1,0,0,1,1,"):
            king_buckets(str(table))
    with warnings.catch_warnings(action="error"):
        assert len(king_buckets(str([0, 0, 1, 1, 2, 2, 3, 3] * 8))) == 64


def test_a_run_in_bfloat16_is_near_that_in_float32_and_is_remembered(tmp_path, command):
    data = write(tmp_path, "bulletformat")
    run = [data, *SMALL, "--layers", 4, "--output-buckets", 2, "--validation", data]
    command("train", *run, "--out", "plain", "--superbatches", 2)
    command("train", *run, "--out", "mixed", "--superbatches", 1, "--precision", "bfloat16")
    command("train", *run, "--out", "mixed", "--superbatches", 2, "--resume")
    plain, mixed = (chess.read_log(name)[-1]["validation_loss"] for name in ("plain", "mixed"))
    assert mixed != plain and mixed == pytest.approx(plain, rel=2**-7)
    assert 'precision = "bfloat16"' in (tmp_path / "mixed/options.toml").read_text()
