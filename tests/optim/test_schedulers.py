"""Learning-rate schedules against PyTorch's."""

import json

import numpy as np
import pytest
import torch

import treadle
from tests.modes import assert_never_retraced

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of", "ignore:The epoch parameter")

# Each takes the module of schedules and an optimizer.
SCHEDULES = {
    "step": lambda s, o, **k: s.StepLR(o, 7, 0.5, **k),
    "multi_step": lambda s, o, **k: s.MultiStepLR(o, [20, 0, 4, 4], 0.7, **k),
    "constant": lambda s, o, **k: s.ConstantLR(o, 0.25, 9, **k),
    "linear": lambda s, o, **k: s.LinearLR(o, 0.1, 0.8, 30, **k),
    "exponential": lambda s, o, **k: s.ExponentialLR(o, 0.9, **k),
    "polynomial": lambda s, o, **k: s.PolynomialLR(o, 30, 2.0, **k),
    "cosine": lambda s, o, **k: s.CosineAnnealingLR(o, 13, 0.001, **k),
    "lambda": lambda s, o, **k: s.LambdaLR(o, [lambda e: 1 / (1 + e), lambda e: 0.9**e], **k),
    "multiplicative": lambda s, o, **k: s.MultiplicativeLR(o, lambda e: 1 - 0.01 * e, **k),
    "restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 7),
    "growing_restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 3, 2, 0.001),
    "cyclic": lambda s, o: s.CyclicLR(o, 0.01, [0.1, 0.2], 4, 7),
    "halving_cyclic": lambda s, o: s.CyclicLR(o, 0.01, 0.1, 5, mode="triangular2"),
    "fading_cyclic": lambda s, o: s.CyclicLR(o, 0.01, 0.1, 5, mode="exp_range", gamma=0.9),
    "scaled_cyclic": lambda s, o: s.CyclicLR(o, 0.01, 0.1, 5, scale_fn=lambda cycle: 1 / cycle),
    "one_cycle": lambda s, o, **k: s.OneCycleLR(o, [0.1, 0.2], 60, **k),
    "three_phases": lambda s, o: s.OneCycleLR(
        o, 0.1, epochs=5, steps_per_epoch=10, anneal_strategy="linear", three_phase=True
    ),
    "plateau": lambda s, o: s.ReduceLROnPlateau(o, patience=2, cooldown=2, min_lr=[1e-4, 0]),
    "rising_plateau": lambda s, o: s.ReduceLROnPlateau(o, "max", 0.5, 1, 0.2, "abs"),
    "sequential": lambda s, o: s.SequentialLR(
        o, [s.LinearLR(o, 0.1), s.ConstantLR(o, 0.5, 3), s.CosineAnnealingLR(o, 20)], [5, 12]
    ),
    "chained": lambda s, o: s.ChainedScheduler([s.LinearLR(o, 0.1), s.StepLR(o, 9, 0.5)]),
}
each_schedule = pytest.mark.parametrize("name", SCHEDULES)
METRICS = np.random.default_rng(0).uniform(size=50)


def make(library, name, kind="Adam"):
    groups = [{"params": library.ones(1).double().requires_grad_(), "lr": lr} for lr in (0.1, 0.03)]
    optimizer = getattr(library.optim, kind)(groups)
    return optimizer, SCHEDULES[name](library.optim.lr_scheduler, optimizer)


def settings(optimizer, scheduler):
    groups = optimizer.param_groups
    assert scheduler.get_last_lr() == [group["lr"] for group in groups]
    return [(g["lr"], g["betas"][0] if "betas" in g else g["momentum"]) for g in groups]


def run(optimizer, scheduler, metrics=METRICS):
    trajectory = [settings(optimizer, scheduler)]
    for metric in metrics:
        scheduler.step(*[metric] * (type(scheduler).__name__ == "ReduceLROnPlateau"))
        trajectory.append(settings(optimizer, scheduler))
    return trajectory


@each_schedule
@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_schedules_match_pytorch(name, kind):
    expected = run(*make(torch, name, kind))
    np.testing.assert_allclose(run(*make(treadle, name, kind)), expected, rtol=1e-9, atol=1e-15)


@each_schedule
def test_a_compiled_step_follows_the_schedule(name):
    def weights(library, prepare):
        optimizer, scheduler = make(library, name)
        a, b = (group["params"][0] for group in optimizer.param_groups)

        @prepare
        def step():
            optimizer.zero_grad()
            (a * b - 9).square().sum().backward()
            optimizer.step()

        for metric in METRICS:
            step()
            run(optimizer, scheduler, [metric])
            yield a.item(), b.item()
        assert_never_retraced(step)

    expected = list(weights(torch, lambda step: step))
    np.testing.assert_allclose(list(weights(treadle, treadle.compile)), expected, rtol=1e-9)


@each_schedule
def test_a_saved_schedule_is_plain_data_and_continues(name):
    first, second = make(treadle, name), make(treadle, name)
    run(*first, METRICS[:8])
    for saved, loaded in zip(first, second):
        loaded.load_state_dict(json.loads(json.dumps(saved.state_dict())))
    assert run(*second, METRICS[8:]) == run(*first, METRICS[8:])


@pytest.mark.parametrize("name", [*list(SCHEDULES)[:9], "one_cycle"])
def test_resuming_editing_and_jumping_match_pytorch(name):
    def trajectory(library):
        optimizer, scheduler = make(library, name)
        run(optimizer, scheduler, METRICS[:6])
        scheduler = SCHEDULES[name](library.optim.lr_scheduler, optimizer, last_epoch=6)
        resumed = run(optimizer, scheduler, METRICS[:3])
        optimizer.param_groups[0]["lr"] = 0.5
        scheduler.step()
        edited = run(optimizer, scheduler, METRICS[:9])
        scheduler.step(25)
        return resumed + edited + run(optimizer, scheduler, METRICS[:3])

    np.testing.assert_allclose(trajectory(treadle), trajectory(torch), rtol=1e-9, atol=1e-15)


@pytest.mark.parametrize(
    "build",
    [
        lambda s, o: s.StepLR(o, 0),
        lambda s, o: s.LinearLR(o, 2),
        lambda s, o: s.OneCycleLR(o, 0.1),
        lambda s, o: s.OneCycleLR(o, [0.1, 0.1, 0.1], 10),
        lambda s, o: run(o, s.OneCycleLR(o, 0.1, 10)),
        lambda s, o: s.CyclicLR(o, 0.1, 0.2, mode="square"),
        lambda s, o: s.ReduceLROnPlateau(o, factor=1),
        lambda s, o: s.SequentialLR(o, [s.StepLR(o, 1)], [3]),
        lambda s, o: s.ChainedScheduler([s.ReduceLROnPlateau(o)]),
    ],
)
def test_bad_arguments_raise(build):
    with pytest.raises(ValueError, match=r"\w"):
        build(treadle.optim.lr_scheduler, make(treadle, "step")[0])


@pytest.mark.parametrize("name", [name for name in SCHEDULES if "plateau" not in name])
def test_assigning_last_epoch_matches_pytorch(name):
    def trajectory(library):
        optimizer, scheduler = make(library, name)
        scheduler.last_epoch = 5
        return run(optimizer, scheduler, METRICS[:20])

    np.testing.assert_allclose(trajectory(treadle), trajectory(torch), rtol=1e-9, atol=1e-15)


@pytest.mark.parametrize("name", ["restarts", "growing_restarts"])
def test_warm_restarts_jump_and_resume_as_in_pytorch(name):
    def trajectory(library):
        optimizer, scheduler = make(library, name)
        scheduler.step(10.5)
        jumped = run(optimizer, scheduler, METRICS[:15])
        scheduler = type(scheduler)(optimizer, 3, 2, last_epoch=7)
        return jumped + run(optimizer, scheduler, METRICS[:9])

    np.testing.assert_allclose(trajectory(treadle), trajectory(torch), rtol=1e-9, atol=1e-15)


def test_warm_restarts_saved_with_only_their_epoch_continue():
    first, second = make(treadle, "growing_restarts"), make(treadle, "growing_restarts")
    run(*first, METRICS[:11])
    state = first[1].state_dict()
    second[1].load_state_dict({key: state[key] for key in state.keys() - {"T_cur", "T_i"}})
    second[0].load_state_dict(first[0].state_dict())
    assert run(*second) == run(*first)
