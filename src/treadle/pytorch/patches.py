"""Wraps the parts of PyTorch that a pending tensor does not see as one call.

The wrappers stay once they are installed, and only pass calls on while no adapter is in force.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.dlpack
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from treadle.core import settings, source
from treadle.pytorch import categorical, dispatch, gradients, layers, optimizers, standing
from treadle.pytorch.adapter import in_force
from treadle.pytorch.batches import batch_of
from treadle.pytorch.memory import Declined
from treadle.pytorch.pending import Pending, real_of, with_real

_is_profiling = torch._C._autograd._profiler_enabled


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` takes the original function first."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(call) if is_static else call)


def _attempt(name: str, function: Callable[..., Any], *args: Any) -> Any:
    """The result of one of the adapter's functions, or `NotImplemented` if it is PyTorch's call."""
    if (adapter := in_force.adapter) is None:
        return NotImplemented
    try:
        return adapter.attempt(function, *args)
    except Declined as refusal:
        adapter.note(name, refusal)
        return NotImplemented


def _in_pytorch(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function with the adapter off."""
    if (adapter := in_force.adapter) is None:
        return original(*args, **kwargs)
    was_watching = adapter.is_watching
    adapter.rest()
    in_force.adapter = None
    try:
        return original(*args, **kwargs)
    finally:
        in_force.adapter = adapter
        if was_watching:
            adapter.watch_if_useful()


def _on_real(cause: str) -> Callable[..., Any]:
    """A wrapper for a function that looks at the type of its tensors, or beneath it."""

    def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return _in_pytorch(original, *with_real(args, cause), **with_real(kwargs, cause))

    return call


def _wrap_step(kind: Any) -> None:
    """A step with no hook skips PyTorch's wrappers, which take as long as treadle's update."""
    plain = kind.step
    was_hooked = hasattr(plain, "hooked")
    hooked = plain if was_hooked else kind.profile_hook_step(plain)

    @functools.wraps(plain)
    def step(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(optimizer) not in optimizers.KINDS:
            is_own = type(optimizer).step is step  # Or else a subclass's has run the hooks.
            return (hooked if is_own else plain)(optimizer, *args, **kwargs)
        if in_force.adapter is None or _is_observed(optimizer):
            return hooked(optimizer, *args, **kwargs)
        return take_step(optimizer, *args, **kwargs)

    def take_step(optimizer: Any, closure: Callable[[], Any] | None = None) -> Any:
        adapter, loss = in_force.adapter, None
        assert adapter is not None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            adapter.attempt(optimizers.update, optimizer, optimizer.param_groups)
        except Declined:  # `_init_group` finds the cause again, and reports it.
            hooked(optimizer)
        adapter.watch_if_useful()
        return loss

    step.hooked = True  # type: ignore[attr-defined]
    kind.step = step


def _is_observed(optimizer: Any) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or _is_profiling()
    )


def _init_group(original: Any, optimizer: Any, group: Any, *lists: Any) -> Any:
    """PyTorch's `step` updates the parameters that this lists. So it lists none that treadle has.

    Steps come this way if they have hooks, or if a scheduler took the method before it was wrapped.
    """
    if type(optimizer) in optimizers.KINDS:
        name = f"{type(optimizer).__name__}.step()"
        if _attempt(name, optimizers.update, optimizer, [group]) is not NotImplemented:
            return False
    if in_force.adapter is not None:
        gradients.settle_all()
    return original(optimizer, group, *lists)


def _run_engine(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if in_force.adapter is not None and kwargs.get("accumulate_grad"):
        gradients.settle_all()
    return original(*args, **kwargs)


def _zero_grad(original: Any, optimizer: Any, set_to_none: bool = True) -> None:
    """PyTorch's own opens a profiler's range, which takes longer than the work."""
    if not set_to_none or in_force.adapter is None or _is_profiling():
        return original(optimizer, set_to_none)
    for group in optimizer.param_groups:
        gradients.drop(group["params"])


def _without_dynamo(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """PyTorch takes a second to import Dynamo for these, only to tell it to skip them."""
    if in_force.adapter is None or "torch._dynamo" in sys.modules:
        return original(*args, **kwargs)
    return original.__wrapped__(*args, **kwargs)


def _add_param_group(original: Any, /, *args: Any, **kwargs: Any) -> None:
    """A model is about to be trained, so its first step is watched too."""
    _without_dynamo(original, *args, **kwargs)
    if (adapter := in_force.adapter) is not None:
        adapter.start_afresh()
        adapter.watch_if_useful()


def _clip_grad_norm(
    original: Any,
    parameters: Any,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Any:
    if in_force.adapter is not None and not error_if_nonfinite:
        listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if listed:  # Otherwise PyTorch may have a warning to give.
            parameters = listed
            arguments = listed, max_norm, norm_type
            norm = _attempt("clip_grad_norm_()", gradients.clip_grad_norm_, *arguments)
            if norm is not NotImplemented:
                return norm
    return original(parameters, max_norm, norm_type, error_if_nonfinite, foreach)


def _manual_seed(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Compiled code rounds differently, so a seeded run must reach it at the same call."""
    if standing.standings or in_force.adapter is not None:
        settings.reset_counts("manual_seed()")
        standing.forgive_all()
    return original(*args, **kwargs)


def _fetch(original: Any, fetcher: Any, rows: Any) -> Any:
    if in_force.adapter is None:
        return original(fetcher, rows)
    return _in_pytorch(lambda: batch_of(fetcher, rows) or original(fetcher, rows))


def _set_attribute(tensor: torch.Tensor, name: str, value: Any) -> None:
    """PyTorch asks only the tensor whose `.data` is set whether it overrides that."""
    if name == "data" and type(value) is Pending:
        value = real_of(value, ".data")
    object.__setattr__(tensor, name, value)


def _new_tensor(*args: Any, **kwargs: Any) -> Any:
    """`Tensor.__new__`. PyTorch gives a subclass only to an alias that no Python code has seen.

    Dynamo cannot be imported unless this has the signature of the original.
    """
    new: Any = torch._C.TensorBase.__new__
    if len(args) > 1 and type(args[1]) is Pending:
        args = args[0], real_of(args[1], "a subclass"), *args[2:]
    return new(*args, **kwargs)


def _compile(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    install_in_dynamo()
    return result


def install_in_dynamo() -> None:
    """Dynamo would trace into the adapter, so there `torch.compile` leaves a function as it is."""
    if (module := sys.modules.get("torch._dynamo.eval_frame")) is not None:
        _skip_frames(module)


@functools.cache
def _skip_frames(module: Any) -> None:
    def choose(original: Any, callback: Any) -> Any:
        return original(callback) if in_force.adapter is None else None

    _wrap(module, "_callback_from_stance", choose)


@functools.cache
def install() -> None:
    source.count_as_library(os.path.dirname(torch.__file__))
    layers.install()
    functional: Any = torch.nn.functional
    functional.handle_torch_function = dispatch.functional_handler(functional.handle_torch_function)

    base: Any = torch.autograd.function._SingleLevelFunction  # `Function.apply` ends in its own.
    apply = _on_real("an autograd.Function")

    def apply_function(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return apply(super(base, cls).apply, *args, **kwargs)

    base.apply = classmethod(apply_function)
    _wrap(torch.nn.Parameter, "__new__", _on_real("Parameter()"))
    _wrap(torch.jit._trace, "_trace_impl", _on_real("jit.trace()"))
    _wrap(torch.jit, "trace_module", _on_real("jit.trace()"))
    _wrap(torch.Tensor, "_make_subclass", _on_real("a subclass"))
    torch.Tensor.__new__ = staticmethod(_new_tensor)  # type: ignore[method-assign]
    for owner in torch, torch.utils.dlpack:
        _wrap(owner, "to_dlpack", _on_real("to_dlpack()"))
    _wrap(torch, "cond", _on_real("cond()"))
    _wrap(torch, "compile", _compile)
    torch.Tensor.__setattr__ = _set_attribute  # type: ignore[assignment, method-assign]

    for kind in optimizers.KINDS:
        if "step" in vars(kind):
            _wrap_step(kind)
        if "_init_group" in vars(kind):
            _wrap(kind, "_init_group", _init_group)
    _wrap(torch.optim.Optimizer, "zero_grad", _zero_grad)
    _wrap(torch.optim.Optimizer, "add_param_group", _add_param_group)
    for name in "state_dict", "load_state_dict":
        _wrap(torch.optim.Optimizer, name, _without_dynamo)
    for owner in torch.nn.utils, torch.nn.utils.clip_grad:
        _wrap(owner, "clip_grad_norm_", _clip_grad_norm)
    _wrap(torch.distributions.Categorical, "__init__", categorical.build)
    _wrap(torch.distributions.Categorical, "sample", categorical.sample)
    _wrap(torch.distributions.Categorical, "log_prob", categorical.log_prob)
    _wrap(torch.autograd, "_engine_run_backward", _run_engine)
    _wrap(_MapDatasetFetcher, "fetch", _fetch)
    _wrap(torch.random, "_manual_seed_impl", _manual_seed)
