"""Runs each example as a script, and checks the result that it prints last."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture
def run(capsys, monkeypatch):
    def output_of(name, *args):
        path = str(EXAMPLES / f"{name}.py")
        monkeypatch.setattr(sys, "argv", [path, *map(str, args)])
        runpy.run_path(path, run_name="__main__")
        return capsys.readouterr().out

    return output_of


def last_number_after(words, output):
    return float(re.findall(rf"{words} ([\d.]+)", output)[-1])


def test_digits(run):
    last_line = run("digits").splitlines()[-1]
    assert last_number_after("held-out accuracy", last_line) >= 96
    assert re.search(r"%, [\d,]+ steps per second$", last_line)


@pytest.mark.skipif(not FASHION_MNIST.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist(run):
    assert last_number_after("test accuracy", run("fashion_mnist", FASHION_MNIST)) >= 87


def test_fashion_mnist_names_a_missing_file(run, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run("fashion_mnist", tmp_path)
    assert str(tmp_path / "train-images-idx3-ubyte") in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "percent"), [("convolution", 97), ("factorisation_machine", 82), ("own_operation", 95)]
)
def test_classifiers(run, name, percent):
    assert last_number_after("held-out accuracy", run(name)) >= percent


@pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")
def test_digits_in_c(run, tmp_path):
    output = run("digits_in_c", tmp_path)
    assert last_number_after("agreement with treadle", output) == 100
    assert last_number_after("held-out accuracy", output) >= 96


def test_own_rewrite(run):
    output = run("own_rewrite")
    assert "'diagonal_of_product': 1" in output
    assert last_number_after("largest difference", output) < 1e-5


def test_heat_equation(run):
    assert last_number_after("exact solution", run("heat_equation")) < 0.002


def test_transformer(run):
    output = run("transformer")
    assert last_number_after("loss", output) < 0.4
    assert "Errors should never pass silently.\nUnless explicitly silenced." in output


def test_decision_regions(run, tmp_path):
    output = run("decision_regions", tmp_path / "regions.png")
    assert last_number_after("layers: held-out accuracy", output) >= 97
    assert last_number_after("neighbours: held-out accuracy", output) >= 97
    assert (tmp_path / "regions.png").read_bytes().startswith(b"\x89PNG")


def test_table(run):
    assert last_number_after("held-out accuracy", run("table")) >= 93


def test_table_with_text_and_gaps(run, tmp_path):
    colours = ["red", "green", "blue", ""]
    rows = [f"{'yes' if i % 4 < 2 else 'no'},{colours[i % 4]},{i % 7 or ''},1" for i in range(200)]
    (tmp_path / "table.csv").write_text("\n".join(["answer,colour,size,constant", *rows]))
    output = run("table", tmp_path / "table.csv", "--target", "answer")
    assert last_number_after("held-out accuracy", output) == 100
