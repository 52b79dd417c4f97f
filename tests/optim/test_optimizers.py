"""Optimizers against PyTorch's trajectories, and against bullet's rules where it has none."""

import copy

import numpy as np
import pytest
import torch

import treadle
from tests.modes import assert_never_retraced, eager_and_compiled
from treadle import optim

STEPS = 50
CASES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"betas": (0.7, 0.9), "eps": 0.01, "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {"weight_decay": 0.2, "maximize": True}),
    ("RAdam", {"weight_decay": 0.1}),
    (
        "RAdam",
        {"betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 1, "decoupled_weight_decay": True},
    ),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("Adadelta", {"rho": 0.8, "weight_decay": 0.1}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
]
each_case = pytest.mark.parametrize(("name", "options"), CASES)


class Problem:
    """A small regression, with the bias in a group of its own and a parameter that is unused."""

    def __init__(self, library, name, options, dtype="float64"):
        random = np.random.default_rng(0)
        self.weights = [
            library.tensor(random.normal(size=shape).astype(dtype), requires_grad=True)
            for shape in [(5, 3), (), (2,)]
        ]
        self.batches = library.tensor(random.normal(size=(STEPS, 7, 5)).astype(dtype))
        groups = [{"params": self.weights[0]}, {"params": self.weights[1:], "lr": 0.003}]
        self.optimizer = getattr(library.optim, name)(groups, lr=0.02, **options)

    def step(self, x):
        self.optimizer.zero_grad()
        ((x @ self.weights[0] + self.weights[1]).tanh() - x[:, :3]).square().mean().backward()
        self.optimizer.step()

    def run(self, step, batches):
        trajectory = []
        for x in batches:
            step(x)
            self.optimizer.param_groups[0]["lr"] *= 0.98
            trajectory.append(np.concatenate([w.detach().numpy().ravel() for w in self.weights]))
        return np.array(trajectory)


@eager_and_compiled
@pytest.mark.parametrize(
    ("name", "options", "dtype"),
    [(*case, "float64") for case in CASES] + [("AdamW", {}, "float32"), ("RAdam", {}, "float32")],
)
def test_trajectories_match_pytorch(name, options, dtype, prepare):
    ours, theirs = Problem(treadle, name, options, dtype), Problem(torch, name, options, dtype)
    step = prepare(ours.step)
    np.testing.assert_allclose(
        ours.run(step, ours.batches),
        theirs.run(theirs.step, theirs.batches),
        rtol=0,
        atol=1e-10 if dtype == "float64" else 1e-5,
        strict=True,
    )
    assert_never_retraced(step)


def converted(tree):
    if isinstance(tree, dict):
        return {key: converted(value) for key, value in tree.items()}
    return treadle.tensor(tree.numpy()) if isinstance(tree, torch.Tensor) else tree


@each_case
@pytest.mark.parametrize("source", [treadle, torch], ids=["treadle", "torch"])
def test_a_loaded_state_continues_the_run(name, options, source):
    first, second = Problem(source, name, options), Problem(treadle, name, options)
    first.run(first.step, first.batches[:3])
    second.optimizer.load_state_dict(converted(first.optimizer.state_dict()))
    for loaded, saved in zip(second.weights, first.weights):
        loaded.detach().copy_(treadle.tensor(saved.detach().numpy()))
    expected = first.run(first.step, first.batches[3:9])
    np.testing.assert_allclose(second.run(second.step, second.batches[3:9]), expected, atol=1e-10)


@each_case
def test_a_compiled_step_uses_the_state_that_was_loaded_last(name, options):
    problem = Problem(treadle, name, options)
    step = treadle.compile(problem.step)
    problem.run(step, problem.batches[:3])
    twin = copy.deepcopy(problem)
    problem.run(step, problem.batches[3:6])
    problem.optimizer.load_state_dict(twin.optimizer.state_dict())
    for loaded, saved in zip(problem.weights, twin.weights):
        loaded.detach().copy_(saved.detach())
    expected = twin.run(twin.step, twin.batches[6:10])
    np.testing.assert_allclose(problem.run(step, problem.batches[6:10]), expected, atol=1e-12)


def bullet(w, grads, rectified, lr=0.05, beta2=0.999, decay=0.01, limit=0.7):
    """bullet's AdamW and Ranger, one formula at a time."""
    beta1 = 0.99 if rectified else 0.9
    m = v = slow = 0
    for t, g in enumerate(grads, 1):
        size, divides = lr, True
        if rectified:
            n = 2 / (1 - beta2) - 1
            rho = n - 2 * t * beta2**t / (1 - beta2**t)
            size, divides = lr / (1 - beta1**t), rho > 5
            if divides:
                size *= np.sqrt(
                    (1 - beta2**t) * (rho - 4) * (rho - 2) * n / (n - 4) / rho / (n - 2)
                )
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
        w = w * (1 - decay * size) - size * m / (np.sqrt(v) + 1e-8 if divides else 1)
        w = w.clip(-limit, limit)
        if rectified and t % 6 == 0:
            w = slow = (slow + w) / 2
        yield w


def step_with(optimizer, w):
    def step(grad):
        w.grad = grad
        optimizer.step()

    return step


@eager_and_compiled
@pytest.mark.parametrize(
    ("name", "options"), [("AdamW", {"bias_correction": False}), ("Ranger", {})]
)
def test_trajectories_match_bullet(name, options, prepare):
    start, *grads = np.random.default_rng(0).normal(size=(STEPS + 1, 9))
    w = treadle.tensor(start, requires_grad=True)
    optimizer = getattr(optim, name)([{"params": [w], "clip": (-0.7, 0.7), **options}], lr=0.05)
    step = prepare(step_with(optimizer, w))
    for grad, expected in zip(grads, bullet(start, grads, rectified=name == "Ranger")):
        step(treadle.tensor(grad))
        np.testing.assert_allclose(w.detach().numpy(), expected, atol=1e-12)
    assert_never_retraced(step)


@eager_and_compiled
def test_a_parameter_and_its_gradient_may_differ_in_layout(prepare):
    w = treadle.zeros(2, 2).t().requires_grad_()
    step = prepare(step_with(optim.SGD([w], lr=1), w))
    for count in range(1, 5):
        step(treadle.tensor([[1.0, 2.0], [3.0, 4.0]]))
        assert (w / count).tolist() == [[-1, -2], [-3, -4]]


@eager_and_compiled
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.1}),
        ("AdamW", {"betas": (0.1, 0.1)}),
        ("RMSprop", {"alpha": 0.1, "momentum": 0.1, "centered": True}),
    ],
)
def test_idle_state_is_never_subnormal_and_nan_is_kept(name, options, prepare):
    w = treadle.ones(2, requires_grad=True)
    optimizer = getattr(optim, name)([w], **options)
    step = prepare(step_with(optimizer, w))
    step(treadle.tensor([1, np.nan]))
    decaying = [value for key, value in optimizer.state[w].items() if key != "step"]
    for _ in range(STEPS):
        step(treadle.zeros(2))
        assert not any(0 < abs(value[0].item()) < np.finfo("float32").tiny for value in decaying)
    assert all(value[0] == 0 and value[1].isnan() for value in decaying)


def test_steps_are_counted_past_the_precision_of_a_float32():
    problem = Problem(treadle, "Adam", {}, "float32")
    problem.step(problem.batches[0])
    saved = problem.optimizer.state_dict()
    saved["state"][0]["step"] = treadle.tensor(2.0**24)
    problem.optimizer.load_state_dict(saved)
    problem.step(problem.batches[0])
    assert problem.optimizer.state[problem.weights[0]]["step"].item() == 2**24 + 1


@pytest.mark.parametrize(
    "spoil",
    [
        lambda saved: saved["param_groups"].pop(),
        lambda saved: saved["param_groups"][1].update(lr=-1),
        lambda saved: saved["state"][1].update(exp_avg=treadle.zeros(4)),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(spoil):
    problem = Problem(treadle, "Adam", {})
    problem.step(problem.batches[0])
    saved = copy.deepcopy(problem.optimizer.state_dict())
    spoil(saved)
    problem.run(problem.step, problem.batches[:1])
    before = repr(problem.optimizer.state_dict())
    with pytest.raises(ValueError, match=r"load_state_dict|lr must"):
        problem.optimizer.load_state_dict(saved)
    assert repr(problem.optimizer.state_dict()) == before


def test_zero_grad_can_keep_the_gradient_and_step_runs_a_closure():
    w = treadle.ones(1, requires_grad=True)
    optimizer = optim.SGD([("w", w)], lr=0.25)

    def closure():
        loss = (w * 2).sum()
        loss.backward()
        return loss

    with treadle.no_grad():
        assert optimizer.step(closure).item() == 2
    grad = w.grad
    optimizer.zero_grad(set_to_none=False)
    assert (w.item(), grad.item(), w.grad.item()) == (0.5, 0, 0)


@pytest.mark.parametrize("library", [treadle, torch], ids=["treadle", "torch"])
@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda optim, w: optim.SGD(w), TypeError),
        (lambda optim, w: optim.SGD([]), ValueError),
        (lambda optim, w: optim.SGD([1.0]), TypeError),
        (lambda optim, w: optim.SGD([w * 2]), ValueError),
        (lambda optim, w: optim.SGD([{"params": {w}}]), TypeError),
        (lambda optim, w: optim.SGD([{"params": [w]}, {"params": [w]}]), ValueError),
        (lambda optim, w: optim.SGD([w], nesterov=True), ValueError),
        (lambda optim, w: optim.Adam([w], lr=float("nan")), ValueError),
        (lambda optim, w: optim.Adam([w], betas=(0.9, 1.0)), ValueError),
        (lambda optim, w: optim.RMSprop([w], eps=-1), ValueError),
        (lambda optim, w: optim.LBFGS([{"params": [w]}, {"params": [w.detach()]}]), ValueError),
    ],
)
def test_bad_arguments_raise_what_pytorch_does(make, error, library):
    with pytest.raises(error):
        make(library.optim, library.ones(2, requires_grad=True))
