"""Graphviz itself reads each drawing, and its SVG is searched for what should show."""

import shutil
import subprocess
from xml.etree import ElementTree

import pytest

import treadle
from treadle import nn
from treadle.nn import functional as F

pytestmark = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


def texts_shown(function, *args):
    source = treadle.compile(function).explain(*args).dot().encode()
    process = subprocess.run(["dot", "-Tsvg"], input=source, capture_output=True, check=True)
    assert not process.stderr
    picture = ElementTree.fromstring(process.stdout)
    return ["".join(text.itertext()) for text in picture.iterfind(".//{*}text")]


def test_a_training_step():
    model = nn.Sequential(nn.Conv1d(1, 2, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3))
    optimizer = treadle.optim.SGD(model.parameters(), lr=0.1)

    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    shown = texts_shown(step, treadle.ones(5, 1, 4), treadle.zeros(5).long())
    assert {"input 0", "output 0", "Maximum(·, 0)", "Contract ab,cb → ac"} <= set(shown)
    assert any(text.startswith("store to input") for text in shown)


def test_a_file_name_stays_text():
    name = 'a"<b>&amp;]x.py' + "\x01"
    function = eval(compile("lambda x: -x", name, "eval"))
    shown = texts_shown(function, treadle.ones(2))
    assert any(text.endswith('a"<b>&amp;]x.py?:1') for text in shown)
