"""Times a training step of many small networks under `vmap`, against JAX's.

`python -m benchmarks.ensemble --help` lists the sizes that can be changed. Each library runs in a
process of its own, and the times count only if both give the same losses.
"""

import argparse
import itertools
import json
import os
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.measure import Settings, check_outputs, run_python
from benchmarks.workload import LEARNING_RATE, WEIGHT_DECAY

TARGET = 5
CHECKED_STEPS, STEPS_PER_TIMING, WARM_UP = 5, 20, 200

Layers = list[tuple[np.ndarray, np.ndarray]]  # Weights and biases, with the network's axis first.
Step = Callable[[], Any]


def problem(options: argparse.Namespace) -> tuple[Layers, np.ndarray, np.ndarray]:
    """The initial weights, and one batch of inputs and labels that all networks share."""
    rng, count = np.random.default_rng(0), options.networks
    layers = [
        (
            rng.normal(0, inputs**-0.5, (count, outputs, inputs)).astype(np.float32),
            np.zeros((count, outputs), np.float32),
        )
        for inputs, outputs in itertools.pairwise(options.widths)
    ]
    x = rng.normal(size=(options.batch, options.widths[0])).astype(np.float32)
    return layers, x, rng.integers(options.widths[-1], size=options.batch)


def in_treadle(layers: Layers, inputs: np.ndarray, labels: np.ndarray) -> Step:
    import treadle
    from treadle import func, nn, optim

    stages = [x for weight, _ in layers for x in (nn.Linear(*weight.shape[:0:-1]), nn.ReLU())]
    model = nn.Sequential(*stages[:-1])
    parameters = {
        name: treadle.tensor(array, requires_grad=True)
        for (name, _), array in zip(model.named_parameters(), itertools.chain(*layers))
    }
    optimizer = optim.AdamW(parameters.values(), LEARNING_RATE, weight_decay=WEIGHT_DECAY)

    def loss(own: dict[str, treadle.Tensor], x: treadle.Tensor, y: treadle.Tensor) -> Any:
        return nn.functional.cross_entropy(func.functional_call(model, own, x), y)

    def step(x: treadle.Tensor, y: treadle.Tensor) -> Any:
        optimizer.zero_grad()
        total = func.vmap(loss, (0, None, None))(parameters, x, y).sum()
        total.backward()
        optimizer.step()
        return total.detach()

    compiled = treadle.compile(step, fullgraph=True)
    batch = treadle.tensor(inputs), treadle.tensor(labels)
    return lambda: compiled(*batch)


def in_jax(layers: Layers, inputs: np.ndarray, labels: np.ndarray) -> Step:
    import jax
    import optax

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    initial = jax.device_put([(weight.mT.copy(), bias) for weight, bias in layers])
    optimizer = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    state, structure = jax.tree.flatten((initial, optimizer.init(initial)))

    def loss(own: Any, x: Any, y: Any) -> Any:
        for position, (weight, bias) in enumerate(own):
            x = (jax.nn.relu(x) if position else x) @ weight + bias
        return optax.softmax_cross_entropy_with_integer_labels(x, y).mean()

    def update(state: Any, x: Any, y: Any) -> Any:
        parameters, moments = structure.unflatten(state)
        losses, grads = jax.vmap(jax.value_and_grad(loss), (0, None, None))(parameters, x, y)
        changes, moments = optimizer.update(grads, moments, parameters)
        return jax.tree.leaves((optax.apply_updates(parameters, changes), moments)), losses.sum()

    compiled, batch = jax.jit(update, donate_argnums=0), jax.device_put((inputs, labels))

    def step() -> Any:
        nonlocal state
        state, total = compiled(state, *batch)
        return total

    return step


LIBRARIES = {"treadle": in_treadle, "JAX": in_jax}


def time_steps(step: Step, seconds: float) -> tuple[float, list[float]]:
    """The median time of a step whose loss is read, and the first losses."""
    losses = [float(step()) for _ in range(WARM_UP)][:CHECKED_STEPS]
    timings: list[float] = []
    while sum(timings) < seconds:
        start = perf_counter()
        for _ in range(STEPS_PER_TIMING):
            float(step())
        timings.append(perf_counter() - start)
    return float(np.median(timings)) / STEPS_PER_TIMING, losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", type=int, default=40)
    parser.add_argument("--widths", type=int, nargs="+", default=[16, 32, 32, 4])
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=2, help="for each library")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        library, given = json.loads(options.worker)
        step = LIBRARIES[library](*problem(argparse.Namespace(**given)))
        print(json.dumps(time_steps(step, given["seconds"])))
        return
    settings = Settings(os.cpu_count() or 1, options.seconds)
    (ours, our_losses), (theirs, their_losses) = (
        json.loads(run_python(["-m", __spec__.name, "--worker", job], settings))
        for job in (json.dumps([library, vars(options)]) for library in LIBRARIES)
    )
    check_outputs(our_losses, their_losses)
    widths = "-".join(map(str, options.widths))
    print(
        f"{options.networks} networks of {widths} at batch {options.batch}: "
        f"treadle {ours * 1e6:.0f} µs, JAX {theirs * 1e6:.0f} µs, "
        f"{theirs / ours:.1f}x (target {TARGET}x)"
    )


if __name__ == "__main__":
    main()
