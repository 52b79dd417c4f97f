"""PyTorch's memory may change at any time, and the adapter keeps none of it alive."""

import ctypes
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.utils.checkpoint

import treadle
from tests.pytorch.training import check, network, train
from treadle import pytorch


def through_dlpack(weight):
    array = np.from_dlpack(weight.detach())
    return lambda: array.__imul__(0.5)


def through_its_address(weight):
    address = weight.data_ptr()
    return lambda: ctypes.memset(address, 0, 8)


def in_another_thread(weight):
    def change():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(weight.data.mul_, 0.5).result()

    return change


@pytest.mark.parametrize("way", [through_dlpack, through_its_address, in_another_thread])
@pytest.mark.parametrize("is_operand", [False, True])
def test_memory_may_change_unseen_at_any_moment(way, is_operand):
    def run(adapt):
        torch.manual_seed(0)
        model, x, seen = network(), torch.randn(2, 4), []
        changed = x if is_operand else model[2].weight
        change = way(changed)

        def steps():
            for step in range(12):
                changed.data.add_(0.1)
                first = model(x)
                change()
                loss = (first + model(x)).sum()
                if step % 2:
                    change()
                loss.backward()
                seen.append((first.detach(), model[0].weight.grad.clone()))

        adapt(steps)()
        return seen

    torch.testing.assert_close(run(treadle.compile), run(lambda steps: steps))


@pytest.mark.parametrize("edit", ["x.add_(1)", "optimizer.step()"])
def test_an_edit_before_the_backward_pass_raises(edit):
    def program():
        model, x = network(), torch.randn(2, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(12):
            loss = model(x).sum()
            if step == 11:
                eval(edit, {"x": x, "optimizer": optimizer})
            loss.backward()

    with pytest.raises(RuntimeError, match="inplace"):
        pytorch.Adapted(program)((), {})


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("edit", ["None", "x.add_(1)", "x.data.add_(1)", "old[2].weight.mul_(2)"])
def test_an_old_graph_notices_edits(edit, reads):
    def program():
        old, model, x, found = network(), network(), torch.randn(2, 4), []
        for _ in range(4):
            loss = old(x).sum()
            for _ in range(12):
                (other := model(torch.ones(2, 4)).sum()).backward()
                if reads:
                    other.item()
            with torch.no_grad():
                eval(edit, {"x": x, "old": old})
            try:
                loss.backward()
                found.append(old[0].weight.grad.tolist())
            except RuntimeError as error:
                found.append("inplace" in str(error))
        return found

    check(program)


def test_dropped_models_are_freed():
    def program():
        model = network()
        train(model, torch.optim.Adam(model.parameters()))
        return weakref.ref(model[0].weight), weakref.ref(model[0].weight.untyped_storage())

    references = pytorch.Adapted(program)((), {})
    gc.collect()
    assert [reference() for reference in references] == [None, None]
