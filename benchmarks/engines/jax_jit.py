"""JAX, with the whole step under `jit` and its state donated."""

from functools import partial

import jax
import numpy as np
import optax

from benchmarks.engines.run import Run, Weights, batches_of
from benchmarks.workload import LEARNING_RATE, WEIGHT_DECAY, Workload
from benchmarks.workloads import in_jax

# Every result is read at once, so handing the step to another thread would only add latency.
jax.config.update("jax_cpu_enable_async_dispatch", False)
if jax.default_backend() != "cpu":  # There its products default to fewer digits than float32 has.
    jax.config.update("jax_default_matmul_precision", "highest")


def _reorient(weights: Weights) -> Weights:
    """From PyTorch's order of axes to JAX's, or back."""
    return {name: array if "table" in name else array.T for name, array in weights.items()}


def start(workload: Workload, weights: Weights) -> Run:
    initial = jax.device_put(jax.tree.map(np.ascontiguousarray, _reorient(weights)))
    batches = jax.device_put(list(batches_of(workload)))
    if not workload.trains:
        infer = jax.jit(partial(in_jax.forward, workload, initial))
        return Run(infer, batches, np.asarray, lambda: weights)

    optimizer = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    # A flat list crosses into compiled code faster than a tree does.
    state, structure = jax.tree.flatten((initial, optimizer.init(initial)))

    def loss_of(parameters: Weights, *batch: jax.Array) -> jax.Array:
        if workload.is_mixed:  # JAX's usual form: the model runs on a bfloat16 copy of its weights.
            parameters = jax.tree.map(lambda x: x.astype("bfloat16"), parameters)
        return in_jax.loss(workload, parameters, *batch)

    @partial(jax.jit, donate_argnums=0)
    def update(state: list[jax.Array], *batch: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        parameters, moments = structure.unflatten(state)
        loss, gradients = jax.value_and_grad(loss_of)(parameters, *batch)
        changes, moments = optimizer.update(gradients, moments, parameters)
        return jax.tree.leaves((optax.apply_updates(parameters, changes), moments)), loss

    def train(*batch: jax.Array) -> jax.Array:
        nonlocal state
        state, loss = update(state, *batch)
        return loss

    def current_weights() -> Weights:
        return _reorient(jax.device_get(structure.unflatten(state)[0]))

    return Run(train, batches, float, current_weights)
