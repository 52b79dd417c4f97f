"""Calling a module: its `forward`, and any hooks that see or replace what passes through it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from treadle import Tensor
from treadle.autograd import Function
from treadle.core.grad_mode import is_grad_enabled
from treadle.core.hooks import RemovableHandle


class _Moment(Enum):
    BEFORE_FORWARD = auto()
    AFTER_FORWARD = auto()
    BEFORE_BACKWARD = auto()
    AFTER_BACKWARD = auto()


@dataclass(frozen=True)
class _Hook:
    moment: _Moment
    function: Callable[..., Any]
    prepend: bool
    with_kwargs: bool = False
    always_call: bool = False

    def __call__(self, module: Hooked, args: Any, kwargs: Any, *output: Any) -> Any:
        return self.function(module, args, *([kwargs] if self.with_kwargs else []), *output)


class Hooked:
    """The part of `Module` that calls `forward`, and runs the hooks around it."""

    _hooks: dict[int, _Hook] | None = None

    def _undefined(self, *args: Any, **kwargs: Any) -> Any:
        """Computes the module's output. Call the module itself, so that its hooks run too."""
        raise NotImplementedError(f"{type(self).__name__} does not define 'forward'")

    forward: Callable[..., Any] = _undefined

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._hooks:
            return self._call_with_hooks(args, kwargs)
        return self.forward(*args, **kwargs)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Calls `hook(module, args)` before each `forward`.

        A result other than None replaces `args`.

        With `with_kwargs` it is `hook(module, args, kwargs)`, and may return both. `prepend` runs
        it before the earlier hooks. The handle's `remove()` takes it away.
        """
        return self._register(_Hook(_Moment.BEFORE_FORWARD, hook, prepend, with_kwargs))

    def register_forward_hook(
        self,
        hook: Callable[..., Any],
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> RemovableHandle:
        """Calls `hook(module, args, output)` after each `forward`, until the handle's `remove()`.

        A result other than None replaces the output. With `with_kwargs` it is
        `hook(module, args, kwargs, output)`. `prepend` runs it before the earlier hooks, and
        `always_call` runs it even if `forward` raises.

        Examples:
            >>> layer = nn.Linear(4, 2)
            >>> handle = layer.register_forward_hook(lambda _, args, output: print(output.shape))
            >>> y = layer(treadle.zeros(3, 4))
            treadle.Size([3, 2])
            >>> handle.remove()
        """
        return self._register(_Hook(_Moment.AFTER_FORWARD, hook, prepend, with_kwargs, always_call))

    def register_full_backward_pre_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """Calls `hook(module, grad_output)` when the gradients of the outputs are known.

        A tuple that it returns replaces them. The handle's `remove()` takes the hook away.
        """
        return self._register(_Hook(_Moment.BEFORE_BACKWARD, hook, prepend))

    def register_full_backward_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """Calls `hook(module, grad_input, grad_output)` when the gradients of the inputs are known.

        `grad_input` has an entry for each positional argument, and a tuple that the hook returns
        replaces it. The handle's `remove()` takes the hook away.
        """
        return self._register(_Hook(_Moment.AFTER_BACKWARD, hook, prepend))

    def _register(self, hook: _Hook) -> RemovableHandle:
        if self._hooks is None:
            self._hooks = {}
        return RemovableHandle(self._hooks, hook)

    def _hooks_at(self, moment: _Moment) -> list[_Hook]:
        ordered: list[_Hook] = []
        for hook in (self._hooks or {}).values():
            if hook.moment is moment:
                ordered.insert(0 if hook.prepend else len(ordered), hook)
        return ordered

    def _call_with_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output, waiting = None, self._hooks_at(_Moment.AFTER_FORWARD)
        try:
            for hook in self._hooks_at(_Moment.BEFORE_FORWARD):
                if (changed := hook(self, args, kwargs)) is not None:
                    args, kwargs = changed if hook.with_kwargs else (_as_tuple(changed), kwargs)
            watch = _BackwardWatch(self)
            args = watch.inputs(args)
            output = self.forward(*args, **kwargs)
            while waiting:
                if (changed := waiting.pop(0)(self, args, kwargs, output)) is not None:
                    output = changed
            return watch.outputs(output)
        finally:
            for hook in waiting:  # Any are left only after an error.
                if hook.always_call:
                    hook(self, args, kwargs, output)


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return values if isinstance(values, tuple) else (values,)


Gradients = tuple[Tensor | None, ...]


class _Tap(Function):
    """The identity. In the backward pass, `edit` sees all the gradients and may replace them."""

    @staticmethod
    def forward(ctx: Any, edit: Callable[[Gradients], Gradients], *values: Any) -> Any:
        ctx.edit = edit
        ctx.set_materialize_grads(False)
        constants = [x for x in values if isinstance(x, Tensor) and not x.requires_grad]
        ctx.mark_non_differentiable(*constants)
        return values

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        return None, *ctx.edit(grads)


class _BackwardWatch:
    """Runs the backward hooks for one call of a module, from taps on its inputs and outputs."""

    def __init__(self, module: Hooked) -> None:
        self.module = module
        self.before = module._hooks_at(_Moment.BEFORE_BACKWARD)
        self.after = module._hooks_at(_Moment.AFTER_BACKWARD)
        self.is_active = is_grad_enabled() and bool(self.before or self.after)
        self.output_grads: Gradients = ()

    def inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self.input_count = len(args)
        self.reaches_inputs = any(isinstance(x, Tensor) and x.requires_grad for x in args)
        return _Tap.apply(self.edit_input_grads, *args) if self.is_active else args

    def outputs(self, output: Any) -> Any:
        if not self.is_active:
            return output
        tapped = _Tap.apply(self.edit_output_grads, *_as_tuple(output))
        if not isinstance(output, tuple):
            return tapped[0]
        return tapped if type(output) is tuple else type(output)(*tapped)

    def edit_output_grads(self, grads: Gradients) -> Gradients:
        self.output_grads = self.run(self.before, grads)
        if not self.reaches_inputs:
            self.edit_input_grads((None,) * self.input_count)
        return self.output_grads

    def edit_input_grads(self, grads: Gradients) -> Gradients:
        return self.run(self.after, grads, self.output_grads)

    def run(self, hooks: list[_Hook], grads: Gradients, *others: Gradients) -> Gradients:
        for hook in hooks:
            if (changed := hook.function(self.module, grads, *others)) is None:
                continue
            if len(changed) != len(grads):
                raise RuntimeError(
                    f"a backward hook returned {len(changed)} gradients, not {len(grads)}"
                )
            grads = tuple(changed)
        return grads
