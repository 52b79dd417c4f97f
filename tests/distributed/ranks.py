"""Checks that each rank of a job makes: `mpiexec -n 3 python -m tests.distributed.ranks NAME`."""

import copy
import datetime
import os
import signal
import sys
import time

import pytest
import threadpoolctl

import treadle
from tests.train import job
from treadle import distributed, nn, optim
from treadle.nn.parallel import DistributedDataParallel
from treadle.train import Trainer
from treadle.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])  # Before joining the job.


def everyones(value):
    values = [None] * size
    distributed.all_gather_object(values, value)
    return values


def assert_same_weights(model, reference):
    found = nn.utils.parameters_to_vector(model.parameters()).tolist()
    assert everyones(found) == [found] * size
    expected = nn.utils.parameters_to_vector(reference.parameters()).tolist()
    assert found == pytest.approx(expected, abs=1e-5)


def collectives(prepare):
    def exchange(x):
        total, largest, mean, last = x.clone(), x.long(), x.double(), x.bfloat16()
        distributed.all_reduce(total)
        distributed.all_reduce(largest.t(), distributed.ReduceOp.MAX)
        distributed.all_reduce(mean, distributed.ReduceOp.AVG)
        distributed.broadcast(last, size - 1)
        # These look constant, equal to each other, and on most ranks unused.
        ones = [treadle.ones(2), treadle.ones(2) * (1 + rank)]
        for tensor in ones:
            distributed.all_reduce(tensor)
        gathered = [treadle.zeros(()) for _ in range(size)]
        distributed.all_gather(gathered, x[0, 0])
        results = [total, largest, mean, last, treadle.stack(gathered), *(ones if rank else ())]
        return results[::-1] if rank else results

    run, ranks = prepare(exchange), sum(range(size))
    if rank == 0 and run is not exchange:  # Neither of these may wait for the other ranks.
        assert "AllReduce" in str(run.explain(treadle.ones(2, 3)))
        assert run.profile(treadle.ones(2, 3)).seconds > 0
    for call in range(4):
        results = run(treadle.full((2, 3), float(rank + call)))
        found = [x.flatten()[-1].item() for x in (results[::-1] if rank else results)]
        top = size - 1 + call
        expected = [ranks + size * call, top, ranks / size + call, top, top, size, ranks + size]
        assert found == expected[: 7 if rank else 5]
    assert getattr(run, "trace_count", 1) == 1


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(40, 4, sparse=True)
        self.unused, self.output = nn.Linear(1, 1), nn.Linear(4, 1)

    def forward(self, rows):
        return self.output(self.table(rows).tanh()).square().mean()


def data_parallel(prepare):
    def stepper(model, inner, no_sync):
        dense = optim.SGD(
            [*inner.unused.parameters(), *inner.output.parameters()], 0.1, 0.9, 0, 0.1
        )
        sparse = optim.SparseAdam(inner.table.parameters(), 0.1)

        def step(rows):
            model.zero_grad()
            with no_sync():
                model(rows[:, 0]).backward()
            model(rows[:, 1]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.2)
            dense.step()
            sparse.step()

        return step

    treadle.manual_seed(0)
    reference = Network()
    treadle.manual_seed(rank)
    model = DistributedDataParallel(Network())
    step = prepare(stepper(model, model.module, model.no_sync))
    whole_step = stepper(reference, reference, treadle.enable_grad)
    treadle.manual_seed(1)
    for rows in treadle.randint(40, (5, 2 * size, 2)):
        step(rows[rank::size])
        whole_step(rows)
    assert_same_weights(model, reference)
    if hasattr(step, "explain"):
        assert str(step.explain(rows[rank::size]).graph).count("AllReduce") == 1


def buffers_and_branches():
    layers = nn.ModuleList([nn.Linear(1, 1) for _ in range(size)] + [nn.BatchNorm1d(1)])
    model = DistributedDataParallel(layers, find_unused_parameters=True)
    (
        layers[rank].bias.sum() + 0 * layers[-1](treadle.tensor([[1.0], [3.0]]) + rank).sum()
    ).backward()
    assert [layer.bias.grad.item() for layer in layers[:-1]] == pytest.approx([1 / size] * size)
    assert model.module[-1].running_mean.item() == pytest.approx(0.2)
    with pytest.raises(RuntimeError, match="the model on rank 1"):
        DistributedDataParallel(nn.Linear(1, 1 + rank))


def thawed_and_copied():
    model = DistributedDataParallel(
        nn.Sequential(nn.Linear(1, 1).requires_grad_(False), nn.PReLU())
    )
    model.module[0].requires_grad_(True)
    model.module[1].requires_grad_(False)
    for each in model, copy.deepcopy(model):
        each.module[0](treadle.tensor([float(rank)])).backward()
        assert each.module[0].weight.grad.item() == pytest.approx((size - 1) / 2)


def constant_buffers():
    layer = nn.Linear(2, 2)
    layer.register_buffer("mask", treadle.tensor([1.0, rank]).expand(3, 2))
    model = DistributedDataParallel(layer)
    loss = (model(treadle.ones(3, 2)) * layer.mask).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    treadle.compile(lambda: (model(treadle.ones(3, 2)) * layer.mask).sum().backward())()
    assert layer.bias.grad.tolist() == [9, 0]


def pytorchs_arguments():
    x, everyone = treadle.ones(2), distributed.group.WORLD
    assert distributed.reduce(x, 1, group=everyone, async_op=True).wait()
    assert distributed.barrier(everyone) is None
    assert x.tolist() == [size if rank == 1 else 1] * 2


def trainer_with_own_sharding():
    """Ready-made batches are dealt out, and a `DistributedSampler` is left to do the dividing."""
    treadle.manual_seed(0)
    x, y = treadle.randn(12 * size, 5), treadle.randint(2, (12 * size,))
    dataset, start = TensorDataset(x, y), nn.Linear(5, 2)
    sampled = DataLoader(dataset, 5, sampler=DistributedSampler(dataset, shuffle=False))
    for loader, wrap in (sampled, DistributedDataParallel), (zip(x.split(5), y.split(5)), None):
        model, reference = copy.deepcopy(start), copy.deepcopy(start)
        wrapped = wrap(model) if wrap else model
        Trainer(wrapped, optim.SGD(model.parameters(), 0.1), job.loss, progress=False).fit(loader)
        optimizer = optim.SGD(reference.parameters(), 0.1)
        for batch in DataLoader(dataset, 5 * size):
            optimizer.zero_grad()
            job.loss(reference, batch).backward()
            optimizer.step()
        assert_same_weights(model, reference)
    treadle.manual_seed(rank)
    part, _ = random_split(dataset, [0.5, 0.5])
    with pytest.raises(ValueError, match="different rows"):
        Trainer(model, optimizer, job.loss).fit(DataLoader(part))


def own_dropout():
    model = nn.Linear(1, 1)

    def loss(model, batch):
        model.drawn = treadle.rand(())
        return model(batch[0]).mean()

    drawn = []
    note = [lambda _: drawn.append(model.drawn.item())]
    trainer = Trainer(model, optim.SGD(model.parameters()), loss, callbacks=note, progress=False)
    trainer.fit(DataLoader(TensorDataset(treadle.ones(6, 1)), 6), 3)
    assert len({x for draws in everyones(drawn) for x in draws}) == 3 * size


def checks():
    distributed.init_process_group("gloo", rank=rank, world_size=size)
    assert os.environ["LOCAL_RANK"] == str(rank)
    threads = {treadle.get_num_threads()}
    threads |= {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
    assert threads == {max(treadle.core.threads.available_cpus() // size, 1)}
    for prepare in (lambda function: function), treadle.compile:
        collectives(prepare)
        data_parallel(prepare)
    buffers_and_branches()
    thawed_and_copied()
    constant_buffers()
    pytorchs_arguments()
    trainer_with_own_sharding()
    own_dropout()
    treadle.compile(distributed.barrier)()
    with pytest.raises(RuntimeError, match="barrier"):
        treadle.compile(distributed.barrier, fullgraph=True)()
    distributed.destroy_process_group()
    distributed.init_process_group()
    distributed.barrier()
    from mpi4py import MPI

    MPI.Finalize()
    print("passed")


FAILURES = {
    "raise": lambda: {}["the cause"],
    "exit": lambda: sys.exit("the cause"),
    "kill": lambda: signal.raise_signal(signal.SIGKILL),
    "stall": lambda: time.sleep(600),
    "barrier": distributed.barrier,
    "interrupt": lambda: signal.raise_signal(signal.SIGINT),
}


def fail(how, directory, noisy=""):
    callbacks = [job.AtStep(7, FAILURES[how])] if rank == 1 else []
    options = {"noisy": True} if noisy else {"noisy": False, "rows": (66, 17)}
    trainer, loader, validation = job.build(directory, callbacks=callbacks, **options)
    trainer.fit(loader, 3, validation=validation)


def fail_before_joining():
    if rank == 1:
        FAILURES["raise"]()
    distributed.init_process_group()


def fail_in_own_loop(how):
    distributed.init_process_group(
        timeout=datetime.timedelta(seconds=1) if how == "stall" else None
    )
    try:
        (FAILURES[how] if rank == 1 else lambda: distributed.all_reduce(treadle.ones(1)))()
    finally:
        distributed.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
