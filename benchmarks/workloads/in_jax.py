"""The workloads' models as JAX functions, each in the fastest form that we found.

Weights go by their PyTorch names. All but the tables have their axes reversed, as is usual in JAX.
"""

import math
from collections.abc import Callable
from functools import singledispatch

import jax
import jax.numpy as jnp
import optax
from jax import Array

from benchmarks.workload import Workload
from benchmarks.workloads.dense import Classifier, Perceptron, Tiny
from benchmarks.workloads.gpt import Gpt
from benchmarks.workloads.lenet import Lenet
from benchmarks.workloads.pinn import VISCOSITY, Pinn
from benchmarks.workloads.sparse import Fm, Nnue128

Weights = dict[str, Array]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "ReLU": jax.nn.relu,
    "Tanh": jnp.tanh,
    "GELU": lambda x: jax.nn.gelu(x, approximate=False),
}


def linear(weights: Weights, name: str, x: Array) -> Array:
    weight = weights[f"{name}.weight"]
    return x.astype(weight.dtype) @ weight + weights[f"{name}.bias"]


def layer_norm(weights: Weights, name: str, x: Array) -> Array:
    standardised = jax.nn.standardize(x, epsilon=1e-5)
    return standardised * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def perceptron(weights: Weights, prefix: str, activation: str, x: Array) -> Array:
    layer = 0
    while f"{prefix}{layer + 2}.weight" in weights:
        x = ACTIVATIONS[activation](linear(weights, f"{prefix}{layer}", x))
        layer += 2
    return linear(weights, f"{prefix}{layer}", x)


def cross_entropy(logits: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype("f4"), labels).mean()


def forward(workload: Perceptron, weights: Weights, x: Array) -> Array:
    return perceptron(weights, "", workload.activation, x)


@singledispatch
def loss(workload: Workload, weights: Weights, *batch: Array) -> Array:
    raise NotImplementedError(f"{type(workload).__name__} is not written for JAX")


@loss.register
def tiny_loss(workload: Tiny, weights: Weights, x: Array, y: Array) -> Array:
    return ((forward(workload, weights, x) - y) ** 2).mean()


@loss.register
def classifier_loss(workload: Classifier, weights: Weights, x: Array, labels: Array) -> Array:
    return cross_entropy(forward(workload, weights, x), labels)


@loss.register
def pinn_loss(workload: Pinn, weights: Weights, x: Array, t: Array) -> Array:
    def solution(x: Array, t: Array) -> Array:
        return perceptron(weights, "", "Tanh", jnp.concatenate([x, t], axis=1))

    def with_slopes(x: Array) -> tuple[Array, ...]:
        u, pullback = jax.vjp(solution, x, t)
        return u, *pullback(jnp.ones_like(u))

    (u, u_x, u_t), (_, u_xx, _) = jax.jvp(with_slopes, (x,), (jnp.ones_like(x),))
    return ((u_t + u * u_x - VISCOSITY * u_xx) ** 2).mean()


@loss.register
def nnue_loss(workload: Nnue128, weights: Weights, score: Array, *views: Array) -> Array:
    def sum_rows(view: Array) -> Array:
        # XLA multiplies by a dense matrix of counts much faster than it gathers and scatters rows.
        counts = jnp.zeros((workload.batch, workload.inputs), weights["table"].dtype)
        counts = counts.at[jnp.arange(workload.batch)[:, None], view].add(view >= 0)
        return counts @ weights["table"] + weights["bias"]

    hidden = jnp.concatenate([sum_rows(view) for view in views], axis=1).clip(0, 1) ** 2
    return ((jax.nn.sigmoid(linear(weights, "output", hidden)) - score) ** 2).mean()


@loss.register
def fm_loss(workload: Fm, weights: Weights, indices: Array, clicked: Array) -> Array:
    factors = weights["factor_table"][indices]
    pairs = 0.5 * (factors.sum(1) ** 2 - (factors**2).sum(1)).sum(1)
    singles = weights["linear_table"][indices].sum((1, 2))
    return optax.sigmoid_binary_cross_entropy(weights["bias"] + singles + pairs, clicked).mean()


@loss.register
def lenet_loss(workload: Lenet, weights: Weights, images: Array, labels: Array) -> Array:
    x = images.transpose(0, 2, 3, 1)
    for layer in "03":
        x = jax.lax.conv_general_dilated(
            x,
            weights[f"{layer}.weight"],
            (1, 1),
            "VALID",
            dimension_numbers=("NHWC", "WHIO", "NHWC"),
        )
        x = jax.nn.relu(x + weights[f"{layer}.bias"])
        half = x.shape[1] // 2
        x = x[:, : 2 * half, : 2 * half].reshape(len(x), half, 2, half, 2, -1).max((2, 4))
    features = x.transpose(0, 3, 1, 2).reshape(len(x), -1)
    return cross_entropy(perceptron(weights, "7.", "ReLU", features), labels)


@loss.register
def gpt_loss(workload: Gpt, weights: Weights, text: Array, following: Array) -> Array:
    def attention(packed: Array) -> Array:
        packed = packed.reshape(*text.shape, 3, workload.heads, -1)
        query, key, value = packed.transpose(2, 0, 3, 1, 4)
        scores = query @ key.mT / math.sqrt(query.shape[-1])
        scores = jnp.where(jnp.tri(workload.positions, dtype=bool), scores, -jnp.inf)
        return (jax.nn.softmax(scores) @ value).swapaxes(1, 2).reshape(-1, workload.width)

    x = (weights["token_table.weight"][text] + weights["position_table"]).reshape(text.size, -1)
    for index in range(workload.depth):
        block = f"blocks.{index}"
        normed = layer_norm(weights, f"{block}.attention_norm", x)
        mixed = attention(normed @ weights[f"{block}.query_key_value.weight"])
        x += linear(weights, f"{block}.projection", mixed)
        normed = layer_norm(weights, f"{block}.perceptron_norm", x)
        x += perceptron(weights, f"{block}.perceptron.", "GELU", normed)
    logits = linear(weights, "output", layer_norm(weights, "norm", x))
    return cross_entropy(logits, following.ravel())
