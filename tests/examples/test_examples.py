"""Runs each example as a script, and checks the result that it prints last."""

import re
import runpy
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


def test_heat_equation(run):
    assert last_number_after("exact solution", run("heat_equation")) < 0.002


def test_transformer(run):
    output = run("transformer")
    assert last_number_after("loss", output) < 0.4
    assert "Errors should never pass silently.\nUnless explicitly silenced." in output
