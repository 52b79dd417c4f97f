"""The trainer, and the exchange of gradients, with the model on the GPU."""

import re

import pytest

import treadle
from tests.train import job
from treadle.distributed import collectives
from treadle.train.step import RankShare


@pytest.mark.parametrize("data_is_there", [False, True])
def test_a_resumed_run_is_like_one_on_the_cpu(gpu, data_is_there, tmp_path):
    trainer, loader, validation = job.build()
    expected = trainer.fit(loader, 2, validation=validation)
    for epochs in (1, 2):
        trainer, loader, validation = job.build(tmp_path)
        trainer.model.cuda()
        if data_is_there:
            table = loader.dataset.dataset
            table.tensors = tuple(column.cuda() for column in table.tensors)
        found = trainer.fit(loader, epochs, validation=validation, resume=True)
    assert found.losses == pytest.approx(expected.losses, rel=1e-4)


def test_gradients_go_through_the_host(gpu, monkeypatch):
    """MPI is replaced by a second rank whose batches are the same as this one's."""

    def doubled(self, result, x, turn):
        result[...] = 2 * x

    monkeypatch.setattr(collectives.AllReduce, "fill", doubled)
    found = {}
    for device, turn in ("cpu", None), ("cuda", RankShare(*map(treadle.tensor, (16.0, 0.0, 1)))):
        trainer, _, validation = job.build(noisy=False)
        trainer.model.to(device)
        batch = [entry.to(device) for entry in next(iter(validation))]
        step = trainer._engine._train
        found[device] = [step(batch, rank=turn).flatten()[0].item() for _ in range(4)]
    collectives._tokens.clear()
    assert found["cuda"] == pytest.approx(found["cpu"], rel=1e-4)


def test_the_next_batch_is_sent_while_a_step_runs(stand_in):
    trainer, loader, _ = job.build()
    trainer.model.cuda()
    trainer.fit(loader, 1)
    stand_in.calls.clear()
    trainer.fit(loader, 2)
    marks = {"cuStreamWaitEvent": "copy ", "cuGraphLaunch": "step ", "cuLaunchKernel": "step "}
    marks["cuStreamSynchronize"] = "wait "
    story = "".join(marks.get(name, "") for name in stand_in.calls)
    assert len(re.findall("step (copy )+wait", story)) >= len(loader) - 1
