"""The steps of PyTorch's optimizers, and clipping, on PyTorch's own tensors."""

import io

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import treadle
from tests.pytorch.training import check, network, train
from treadle.pytorch import in_place


@pytest.mark.parametrize(
    ("kind", "options", "is_taken"),
    [
        (torch.optim.Adam, {"weight_decay": 0.1}, True),
        (torch.optim.AdamW, {"amsgrad": True, "maximize": True}, True),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}, True),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}, False),
        (torch.optim.RMSprop, {"momentum": 0.5, "centered": True}, True),
    ],
)
def test_optimizers_keep_their_own_state(kind, options, is_taken):
    def program():
        model = network(nn.Sequential(nn.Tanh(), nn.BatchNorm1d(8), nn.Dropout(0.2)))
        optimizer = kind(model.parameters(), 0.01, **options)
        return train(model, optimizer, 12, lambda: nn.utils.clip_grad_norm_(model.parameters(), 1))

    assert (check(program).left.total() == 0) == is_taken


def test_steps_with_closures_hooks_and_subclasses():
    class Counting(torch.optim.Adam):
        def step(self, closure=None):
            return super().step(closure)

    def program():
        results = []
        for kind, is_hooked in (torch.optim.Adam, False), (torch.optim.Adam, True), (Counting, 0):
            model, x = network(), torch.randn(8, 4)
            optimizer = kind([{"params": each} for each in model.parameters()], 0.01)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            if is_hooked:
                optimizer.register_step_post_hook(lambda *_: results.append(0))

            def closure(model=model, x=x):
                model.zero_grad()
                (loss := model(x).square().mean()).backward()
                return loss

            for _ in range(8):
                results.append(optimizer.step(closure).item())
                scheduler.step()
        return results

    check(program)


def test_a_checkpoint_in_mid_run_holds_only_pytorchs_types():
    def program():
        model, file = network(), io.BytesIO()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        train(model, optimizer)
        torch.save([model.state_dict(), optimizer.state_dict(), model(torch.ones(4))], file)
        train(model, optimizer)
        weights, state, output = torch.load(io.BytesIO(file.getvalue()))
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        return train(model, optimizer), output

    check(program)


def change_the_gradient(model, optimizer):
    model[0].weight.grad = model[0].weight.grad.t().contiguous().t()


def share_memory(model, optimizer):
    optimizer.state[model[0].bias]["exp_avg"] = model[0].bias.data


CHANGES = {
    "rate": lambda model, optimizer: optimizer.param_groups[0].update(lr=0.05, betas=[0.5, 0.9]),
    "decay": lambda model, optimizer: optimizer.param_groups[0].update(weight_decay=0.5),
    "flag": lambda model, optimizer: optimizer.param_groups[0].update(maximize=True),
    "data": lambda model, optimizer: setattr(model[0].bias, "data", torch.ones(8)),
    "no gradient": lambda model, optimizer: setattr(model[0].bias, "grad", None),
    "state": lambda model, optimizer: optimizer.state.clear(),
    "strides": change_the_gradient,
    "sharing": share_memory,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("middle", [nn.Tanh, nn.Softshrink], ids=["ours", "PyTorch's"])
def test_a_compiled_update_notices_changes(middle, change, monkeypatch):
    """The gradients are computed by either library."""

    def program():
        model = network(middle())
        optimizer = torch.optim.Adam(model.parameters(), 0.01)

        def clip():
            norms.append(
                nn.utils.clip_grad_norm_(model.parameters(), 0.1 * len(norms) + 0.1).item()
            )

        norms = []
        train(model, optimizer, 12, clip)
        return norms, train(model, optimizer, 2, lambda: CHANGES[change](model, optimizer))

    ran, run = [], in_place._Program.try_to_run
    monkeypatch.setattr(in_place._Program, "try_to_run", lambda *x: ran.append(run(*x)) or ran[-1])
    treadle.set_hot_threshold(8)
    check(program)
    assert sum(ran) >= 4
