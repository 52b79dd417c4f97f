"""Runs a treadle function on the sample inputs that PyTorch keeps for its namesake.

`check_samples` compares values, shapes, dtypes and gradients with PyTorch's. A sample may be
refused with NotImplementedError, and the caller says how many; any other difference fails.
"""

import contextlib
import functools
import operator
import random
import types
import warnings

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import treadle
from treadle.core.backward import in_recorded_order
from treadle.core.recording import is_compiling
from treadle.core.state import UNSEALED, saved_by
from treadle.core.trees import leaves_of

DTYPES = (torch.float32, torch.int64, torch.bool)
TOLERANCES = {np.dtype("float32"): 1e-4, np.dtype("float64"): 1e-9}

# The samples of these do not have their arguments in the function's order.
REORDERED = {
    "where": treadle.Tensor.where,
    "einsum": lambda operands, equation: treadle.einsum(equation, operands),
}


def entries(name):
    found = [entry for entry in op_db if entry.name == name]
    assert found, f"PyTorch has no samples for {name}"
    return found


def function_named(name):
    """treadle's function, or else its method or property."""
    if name in REORDERED:
        return REORDERED[name]
    with contextlib.suppress(AttributeError):
        return operator.attrgetter(name)(treadle)
    member = getattr(treadle.Tensor, name)
    return member.fget if isinstance(member, property) else member


def samples_of(entry, dtype):
    torch.manual_seed(0)
    is_differentiable = dtype.is_floating_point and entry.supports_autograd
    return list(entry.sample_inputs("cpu", dtype, requires_grad=is_differentiable))


def check_samples(name, *, compiled=False, dtypes=DTYPES, refusals=0, limit=None, device="cpu"):
    """Checks every sample, or a seeded choice of `limit`: one from each variant when `compiled`."""
    function = function_named(name)
    checked = refused = 0
    for entry in entries(name):
        supported = [dtype for dtype in dtypes if entry.supports_dtype(dtype, "cpu")]
        for dtype in supported[:1] if compiled else supported:
            samples = samples_of(entry, dtype)
            random.Random(name).shuffle(samples)
            for sample in samples[: limit or (1 if compiled else None)]:
                try:
                    check_call(entry.op, function, sample, compiled=compiled, device=device)
                    checked += 1
                except NotImplementedError:
                    refused += 1
                    if refused > refusals:
                        raise
    assert checked + refused, f"no sample of {name} has one of {dtypes}"


def translate(value):
    """A PyTorch value as treadle's. A tensor is a copy with the same strides."""
    if isinstance(value, torch.Tensor):
        translate(value.dtype)
        array = value.detach().numpy()
        span = sum((size - 1) * step for size, step in zip(array.shape, value.stride())) + 1
        memory = np.lib.stride_tricks.as_strided(array, [max(span, 0)], [array.itemsize])
        memory = memory.copy() if array.size else np.zeros(1, array.dtype)
        copy = np.lib.stride_tricks.as_strided(memory, array.shape, array.strides)
        return treadle.from_numpy(copy).requires_grad_(value.requires_grad)
    if isinstance(value, torch.dtype | torch.memory_format):
        if not hasattr(treadle, name := str(value).removeprefix("torch.")):
            raise NotImplementedError(f"treadle has no {name}")
        return getattr(treadle, name)
    return str(value) if isinstance(value, torch.device) else value


def check_call(reference, function, sample, *, compiled=False, device="cpu"):
    def separate(value):  # So that a tensor which is passed twice gets two gradients.
        is_tensor = isinstance(value, torch.Tensor)
        return value.detach().requires_grad_(value.requires_grad) if is_tensor else value

    theirs = tree_map(separate, ((sample.input, *sample.args), sample.kwargs))

    def place(value):
        is_moved = treadle.is_tensor(value) and device != "cpu"
        return value.detach().to(device).requires_grad_(value.requires_grad) if is_moved else value

    ours = tree_map(place, tree_map(translate, theirs))
    if "device" in ours[1]:
        ours[1]["device"] = device
    with warnings.catch_warnings(action="ignore"):
        expected = _results_and_gradients(torch, reference, *theirs)
        run = functools.partial(_results_and_gradients, treadle, function)
        try:
            actual = treadle.compile(lambda: run(*ours))() if compiled else run(*ours)
            assert len(actual) == len(expected), "the numbers of results differ"
            for position, pair in enumerate(zip(actual, expected)):
                assert_agrees(*pair, f"result or gradient {position}")
                assert _can_be_viewed_alike(*pair), f"result or gradient {position} has gaps"
            if any(treadle.is_tensor(x) and x.is_cuda for x in tree_leaves(ours)):
                assert all(x.is_cuda for x in actual if treadle.is_tensor(x)), "it left the GPU"
        except Exception as error:
            error.add_note(f"on {sample.summary()}")
            raise


def _can_be_viewed_alike(actual, expected):
    if not isinstance(expected, torch.Tensor) or expected.is_sparse or expected.ndim < 2:
        return True
    return actual.is_contiguous() or not expected.is_contiguous()


def _results_and_gradients(library, function, args, kwargs):
    results = tree_leaves(function(*args, **kwargs))
    outputs = [x for x in results if library.is_tensor(x) and x.requires_grad]
    inputs = [x for x in tree_leaves((args, kwargs)) if library.is_tensor(x) and x.requires_grad]
    if not outputs:
        return results
    if library is treadle and not is_compiling():
        assert_saved_tensors_are_declared(outputs)
    # Uneven weights, so that a gradient which is sent to the wrong place shows.
    weights = [
        x.new_tensor(np.cos(np.arange(x.numel()) * 0.7 + 0.3)).reshape(x.shape) for x in outputs
    ]
    gradients = library.autograd.grad(outputs, inputs, weights, allow_unused=True)
    return results + [library.zeros_like(x) if g is None else g for g, x in zip(gradients, inputs)]


def assert_saved_tensors_are_declared(outputs):
    """A tensor that a pullback holds, but does not declare, could be edited in place unnoticed."""
    for node in in_recorded_order(x._grad_fn for x in outputs if x._grad_fn is not UNSEALED):
        for pullback in node.pullbacks or ():
            declared = {id(x) for x in saved_by(pullback)}
            assert {id(x) for x in _held_by(pullback)} <= declared, f"{node} hides a tensor"


def _held_by(pullback):
    pending, seen = [getattr(pullback, "pullback", pullback)], set()
    while pending:
        if treadle.is_tensor(value := pending.pop()):
            yield value
        elif isinstance(value, types.FunctionType) and value not in seen:
            seen.add(value)
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            pending += leaves_of([cells, value.__defaults__])


def assert_agrees(actual, expected, label=""):
    if not isinstance(expected, torch.Tensor):
        assert actual == expected, label
        return
    actual = actual.to_dense() if actual.is_sparse else actual
    ours, theirs = actual.numpy(force=True), expected.detach().to_dense().numpy()
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), (
        f"{label}: {ours.dtype}{ours.shape} for {theirs.dtype}{theirs.shape}"
    )
    if theirs.dtype.kind != "f":
        np.testing.assert_array_equal(ours, theirs, err_msg=label)
        return
    # Terms as large as the largest result may have cancelled in the smaller ones.
    tolerance = TOLERANCES[theirs.dtype]
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
    np.testing.assert_allclose(ours, theirs, tolerance, tolerance / 10 * scale, err_msg=label)
