"""The stand-in for `safetensors.torch` exchanges files with the real one."""

import pytest
import safetensors.torch
import torch

import treadle
from tests.alias.test_alias import run
from treadle.alias import safetensors as ours


def tied(library):
    model = library.nn.Sequential(library.nn.Linear(2, 2), library.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("to_pytorch", [True, False])
def test_tied_models_cross(to_pytorch, tmp_path):
    sides = [(ours, tied(treadle)), (safetensors.torch, tied(torch))]
    (writer, source), (reader, target) = sides if to_pytorch else sides[::-1]
    writer.save_model(source, tmp_path / "model")
    assert not any(reader.load_model(target, tmp_path / "model"))
    assert target[1].weight.tolist() == source[0].weight.tolist()


def test_bytes_cross():
    contents = ours.save({"w": treadle.arange(4).view(2, 2).T}, {"format": "pt"})
    for reader in ours, safetensors.torch:
        assert reader.load(contents)["w"].tolist() == [[0, 2], [1, 3]]


def test_a_script_imports_it(tmp_path):
    safetensors.torch.save_file({"w": torch.ones(2).bfloat16()}, tmp_path / "weights")
    source = "import sys, safetensors.torch; print(safetensors.torch.load_file(sys.argv[1]))"
    assert run(tmp_path, source, tmp_path / "weights") == [
        "{'w': tensor([1., 1.], dtype=treadle.bfloat16)}"
    ]
