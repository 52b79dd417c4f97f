"""Compares `vmap` and `jvp` with `torch.func`'s, on the samples that PyTorch keeps of a function.

`python -m tests.func.samples NAME...` checks all the samples of those functions.
"""

import random
import sys
import warnings

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

import treadle
from tests.nn.test_op_db import ADAPTED
from tests.op_db import assert_agrees, entries, function_named, samples_of, translate

BATCH = 3
DTYPES = (torch.float64, torch.int64)

# The operands whose values decide a shape, and which therefore cannot differ between examples.
SETS_THE_SHAPE = {"repeat_interleave": [torch.int64], "index_put": [torch.bool]}


def _of_tensors(function, leaves, structure, places):
    """`function` as one of the leaves in `places` alone."""

    def call(*tensors):
        given = dict(zip(places, tensors))
        args, kwargs = tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], structure)
        return tuple(tree_leaves(function(*args, **kwargs)))

    return call


def _weights(library, x, phase):
    return library.tensor(np.cos(np.arange(x.numel()) * 0.7 + phase), dtype=x.dtype).reshape(
        x.shape
    )


def mapped(library, function, tensors):
    """The results of `vmap`, and the gradients of a backward pass through it."""
    inputs = [x.requires_grad_() for x in tensors if x.is_floating_point()]
    results = library.func.vmap(function, randomness="same")(*tensors)
    outputs = [x for x in results if x.requires_grad]
    if not (inputs and outputs):
        return (*results, *map(library.zeros_like, inputs))
    seeds = [_weights(library, x, 0.3) for x in outputs]
    return results + library.autograd.grad(outputs, inputs, seeds, materialize_grads=True)


def pushed(library, function, tensors):
    tangents = tuple(_weights(library, x, i) for i, x in enumerate(tensors))
    results, derivatives = library.func.jvp(function, tuple(tensors), tangents)
    return (*results, *(x for x in derivatives if x.is_floating_point()))


def _batch_of(x):
    """Examples that differ, and are all valid wherever `x` is."""
    x = x.detach()
    varied = [x.flatten().roll(i).reshape(x.shape) for i in range(BATCH)]
    is_offsets = x.ndim == 1 and not x.is_floating_point() and bool((x[1:] >= x[:-1]).all())
    return torch.stack([x] * BATCH if is_offsets else varied)


def _cases(transform, leaves):
    """Which leaves the transform takes, and their values."""
    places = [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
    if transform is pushed:
        floats = [i for i in places if leaves[i].requires_grad]
        return [(floats, [leaves[i].detach().clone() for i in floats])] if floats else []
    choices = [places] + [[i] for i in places if len(places) > 1]
    return [(chosen, [_batch_of(leaves[i]) for i in chosen]) for chosen in choices if chosen]


def check(name, transform, limit=None):
    """Returns how many cases agreed. One that PyTorch refuses is left out."""
    count, function = 0, function_named(name)
    for entry in entries(name):
        functions = entry.op, function
        if adapt := ADAPTED.get(last := name.removeprefix("nn.functional.")):
            functions = adapt(getattr(torch.nn.functional, last)), adapt(function)
        dtypes = [x for x in DTYPES if entry.supports_dtype(x, "cpu")]
        samples = samples_of(entry, dtypes[0]) if dtypes else []
        random.Random(name).shuffle(samples)
        for sample in samples[:limit]:
            if name == "roll" and not sample.input.ndim:  # PyTorch rolls the batch itself.
                continue
            with warnings.catch_warnings(action="ignore"):
                try:
                    count += _check_sample(name, *functions, transform, sample)
                except Exception as error:
                    error.add_note(f"on {sample.summary()}")
                    raise
    return count


def _check_sample(name, reference, function, transform, sample):
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    count = 0
    for places, tensors in _cases(transform, leaves):
        if any(x.dtype in SETS_THE_SHAPE.get(name, ()) for x in tensors):
            continue
        theirs = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in leaves]
        try:
            ours, our_tensors = tree_map(translate, (theirs, tensors))
            _of_tensors(function, tree_map(translate, theirs), structure, [])()
        except NotImplementedError:  # It is refused without the transform too.
            continue
        try:
            expected = transform(torch, _of_tensors(reference, theirs, structure, places), tensors)
        except (RuntimeError, ValueError, IndexError):
            continue
        actual = transform(treadle, _of_tensors(function, ours, structure, places), our_tensors)
        assert len(actual) == len(expected), "the numbers of results differ"
        for position, pair in enumerate(zip(actual, expected)):
            assert_agrees(*pair, f"result {position}, with the leaves {places}")
        count += 1
    return count


if __name__ == "__main__":
    for transform in (mapped, pushed):
        total = 0
        for name in sys.argv[1:]:
            try:
                total += (count := check(name, transform))
                if not count:
                    print(name, transform.__name__, "has no case that PyTorch takes")
            except Exception as error:
                print(name, transform.__name__, repr(error), *getattr(error, "__notes__", ()))
        print(f"{transform.__name__}: {total} cases agree")
