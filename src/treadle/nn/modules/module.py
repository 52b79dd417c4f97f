"""The base of all layers: a tree of parameters, buffers and other modules.

Members are ordinary instance attributes, so reading one costs nothing extra. Assigning one also
adds its name to the tuple of parameter, buffer or child names.
"""

from __future__ import annotations

import textwrap
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, TypeVar

import treadle
from treadle import Tensor
from treadle.core.dtypes import DType
from treadle.core.recording import members
from treadle.core.sparse import SparseRows
from treadle.nn.modules import state
from treadle.nn.modules.hooks import Hooked
from treadle.nn.parameter import Buffer, Parameter

Member = TypeVar("Member")

_REGISTERS = ("_parameter_names", "_buffer_names", "_child_names", "_transient_names")


class Module(Hooked):
    """The base class of layers and models.

    Subclass it, assign parameters and layers as attributes in `__init__`, and define `forward`. The
    module then finds them for `parameters`, `state_dict`, `to` and `train`.

    Examples:
        >>> class Residual(nn.Module):
        ...     def __init__(self, width):
        ...         super().__init__()
        ...         self.layer = nn.Linear(width, width)
        ...
        ...     def forward(self, x):
        ...         return x + self.layer(x).relu()
        >>> list(Residual(4).state_dict())
        ['layer.weight', 'layer.bias']
    """

    training: bool

    _parameter_names: tuple[str, ...] = ()
    _buffer_names: tuple[str, ...] = ()
    _child_names: tuple[str, ...] = ()
    _transient_names: tuple[str, ...] = ()  # The buffers that `state_dict` leaves out.

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        vars(module)["training"] = True
        return module

    def __init__(self) -> None:
        pass

    # Members.

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Parameter):
            self._adopt("_parameter_names", name, value)
        elif name in self._parameter_names:
            self.register_parameter(name, value)
        elif isinstance(value, Module):
            self._adopt("_child_names", name, value)
        elif name in self._child_names:
            self.add_module(name, value)
        elif isinstance(value, Buffer):
            self.register_buffer(name, value, value.persistent)
        elif name in self._buffer_names:
            self.register_buffer(name, value, name not in self._transient_names)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._forget(name, _REGISTERS)

    if TYPE_CHECKING:  # Members that are registered by name are unknown to a type checker.

        def __getattr__(self, name: str) -> Any: ...

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Adds a parameter under `name`, as assigning it would. None reserves the name."""
        self._check_member("_parameter_names", name, param, Parameter)
        self._adopt("_parameter_names", name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Adds a tensor that the module keeps but does not train, such as a running mean.

        It moves with the module, and is in the `state_dict` if it is `persistent`.
        """
        self._check_member("_buffer_names", name, tensor, Tensor)
        self._adopt("_buffer_names", name, tensor)
        if not persistent:
            self._transient_names += (name,)

    def add_module(self, name: str, module: Module | None) -> None:
        """Adds a child module under `name`, as assigning it would. None reserves the name."""
        self._check_member("_child_names", name, module, Module)
        self._adopt("_child_names", name, module)

    register_module = add_module

    def _check_member(self, register: str, name: str, value: object, kind: type) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a member's name must be a string, got {type(name).__name__}")
        if value is not None and not isinstance(value, kind):
            raise TypeError(
                f"cannot assign a {type(value).__name__} as '{name}' of {type(self).__name__}; "
                f"expected a {kind.__name__} or None"
            )
        if not name or "." in name:
            raise KeyError(f"a member's name cannot be empty or contain '.', got {name!r}")
        if hasattr(self, name) and name not in getattr(self, register):
            raise KeyError(f"attribute '{name}' already exists")

    def _adopt(self, register: str, name: str, value: object) -> None:
        attributes, names = vars(self), getattr(self, register)
        is_replaced = name in attributes
        if is_replaced:
            self._forget(name, [other for other in _REGISTERS if other != register])
        if not (is_replaced and name in names):
            attributes[register] = (*names, name)
        attributes[name] = value

    def _forget(self, name: str, registers: Iterable[str]) -> None:
        for register in registers:
            if name in (names := getattr(self, register)):
                vars(self)[register] = tuple(other for other in names if other != name)

    def _members(self, names: Iterable[str]) -> Mapping[str, Any]:
        keys = tuple(names)
        return MappingProxyType(dict(zip(keys, members(self, keys))))

    @property
    def _parameters(self) -> Mapping[str, Parameter | None]:
        return self._members(self._parameter_names)

    @property
    def _buffers(self) -> Mapping[str, Tensor | None]:
        return self._members(self._buffer_names)

    @property
    def _modules(self) -> Mapping[str, Module | None]:
        return self._members(self._child_names)

    # Walking the tree. A member that is shared appears once, under its first name.

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Yields the name of each direct child and the child. A shared one comes once."""
        return _present(self._modules.items(), remove_duplicate=True)

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """Yields the dotted path of each module in the tree and the module, this one first.

        Paths start with `prefix`, and modules in `memo` are skipped. A shared module comes once,
        unless `remove_duplicate` is false.
        """
        memo = set() if memo is None else memo
        if self in memo:
            return
        if remove_duplicate:
            memo.add(self)
        yield prefix, self
        names = self._child_names
        for name, child in zip(names, members(self, names)) if names else ():
            if child is not None:
                yield from child.named_modules(memo, _path(prefix, name), remove_duplicate)

    def _named_tensors(
        self, register: str, prefix: str, recurse: bool, remove_duplicate: bool
    ) -> Iterator[tuple[str, Any]]:
        owners = self.named_modules(None, prefix, remove_duplicate) if recurse else [(prefix, self)]
        found: list[tuple[str, Any]] = []
        for path, owner in owners:
            (names,) = members(owner, (register,))
            if names:
                found += zip([_path(path, name) for name in names], members(owner, names))
        return _present(found, remove_duplicate)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Yields the dotted path of each parameter, such as `"0.weight"`, and the parameter.

        `recurse=False` leaves out those of the children. A shared parameter comes once, unless
        `remove_duplicate` is false.
        """
        return self._named_tensors("_parameter_names", prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields the dotted path of each buffer and the buffer, as `named_parameters` does."""
        return self._named_tensors("_buffer_names", prefix, recurse, remove_duplicate)

    def children(self) -> Iterator[Module]:
        """Yields each direct child once."""
        return (child for _, child in self.named_children())

    def modules(self) -> Iterator[Module]:
        """Yields each module in the tree once, this one first."""
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Yields each parameter once. `recurse=False` leaves out those of the children.

        Examples:
            >>> sum(parameter.numel() for parameter in nn.Linear(4, 2).parameters())
            10
        """
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Yields each buffer once. `recurse=False` leaves out those of the children."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> Module:
        """The module at a dotted path, such as `"encoder.layers.0"`, or an `AttributeError`."""
        module = self
        for name in target.split(".") if target else ():
            module = module._member(name, module._child_names, "module")
        return module

    def get_parameter(self, target: str) -> Parameter:
        """The parameter at a dotted path, such as `"head.weight"`, or an `AttributeError`."""
        path, _, name = target.rpartition(".")
        owner = self.get_submodule(path)
        return owner._member(name, owner._parameter_names, "parameter")

    def get_buffer(self, target: str) -> Tensor:
        """The buffer at a dotted path, such as `"norm.running_mean"`, or an `AttributeError`."""
        path, _, name = target.rpartition(".")
        owner = self.get_submodule(path)
        return owner._member(name, owner._buffer_names, "buffer")

    def _member(self, name: str, names: tuple[str, ...], kind: str) -> Any:
        if name not in names:
            raise AttributeError(f"{type(self).__name__} has no {kind} '{name}'")
        return members(self, (name,))[0]

    # Changing the whole tree.

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Calls `fn` on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Puts the whole tree in training mode, or with `mode=False` in evaluation mode.

        The mode is the attribute `training`, which layers such as dropout and batch normalisation
        read. It has no effect on whether gradients are recorded.
        """
        if not isinstance(mode, bool):
            raise ValueError(f"train: mode must be True or False, got {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Puts the whole tree in evaluation mode: `train(False)`."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Sets `requires_grad` on every parameter. False freezes the module."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Sets the parameters' gradients to None, or to zeros if `set_to_none` is false."""
        for parameter in self.parameters():
            grad = parameter.grad
            if set_to_none or not isinstance(grad, Tensor):
                parameter.grad = None
            else:
                parameter.grad = grad.detach().zero_()

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Moves the parameters and buffers to a device, or converts their floats, in place.

        It takes the arguments of `Tensor.to`. The tensors stay the same objects, so an optimizer
        that holds them goes on working.
        """
        if not treadle.empty(0).to(*args, **kwargs).dtype.is_floating_point:
            raise TypeError("Module.to: expected a floating-point dtype")

        def convert(x: Any) -> Any:
            if isinstance(x, SparseRows):
                return SparseRows(convert(x.indices), convert(x.rows), x.height)
            if x is None or x.dtype.is_floating_point:
                return x if x is None else x.to(*args, **kwargs)
            return x.to(treadle.empty(0, device=x.device).to(*args, **kwargs).device)

        # Everything is converted first, so that running out of memory leaves the module whole.
        changes = [
            (tensor, converted, convert(tensor.grad))
            for tensor in (*self.parameters(), *self.buffers())
            for values in [tensor.detach()]
            if (converted := convert(values)) is not values
        ]
        for tensor, converted, grad in changes:
            tensor.grad, tensor.data = None, converted
            tensor.grad = grad
        return self

    def cpu(self) -> Self:
        """`to("cpu")`: moves the module in place, and returns it."""
        return self.to("cpu")

    def cuda(self, device: int | None = None) -> Self:
        """`to("cuda")`: moves the module in place, and returns it."""
        return self.to("cuda" if device is None else device)

    def bfloat16(self) -> Self:
        """`to(treadle.bfloat16)`: converts the module's floats in place, and returns it."""
        return self.to(treadle.bfloat16)

    def float(self) -> Self:
        """`to(treadle.float32)`: converts the module's floats in place, and returns it."""
        return self.to(treadle.float32)

    def double(self) -> Self:
        """`to(treadle.float64)`: converts the module's floats in place, and returns it."""
        return self.to(treadle.float64)

    # Saving and loading.

    def state_dict(
        self,
        *,
        destination: dict[str, Any] | None = None,
        prefix: str = "",
        keep_vars: bool = False,
    ) -> dict[str, Any]:
        """A dict of the parameters and persistent buffers, by dotted path.

        The tensors share the module's memory, so copy them to keep a snapshot. They are detached
        unless `keep_vars` is set. Each key starts with `prefix`, and `destination` is a dict to
        fill.
        """
        destination = OrderedDict() if destination is None else destination
        for name, tensor in state.own_state(self):
            destination[prefix + name] = tensor if keep_vars else tensor.detach()
        names = self._child_names
        for name, child in zip(names, members(self, names)) if names else ():
            if child is not None:
                path = f"{prefix}{name}."
                child.state_dict(destination=destination, prefix=path, keep_vars=keep_vars)
        return destination

    load_state_dict = state.load_state_dict

    # Printing.

    def extra_repr(self) -> str:
        """The text between the brackets when the module is printed.

        Override it to show settings.
        """
        return ""

    def __repr__(self) -> str:
        lines = self.extra_repr().splitlines()
        if len(lines) <= 1 and not self._child_names:
            return f"{type(self).__name__}({''.join(lines)})"
        lines += [f"({name}): {child!r}" for name, child in self._modules.items()]
        body = textwrap.indent("\n".join(lines), "  ")
        return f"{type(self).__name__}(\n{body}\n)"

    def type(self, dst_type: DType) -> Self:
        """`to(dst_type)`: converts the module's floats in place, and returns it."""
        return self.to(dst_type)


def _path(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _present(
    named: Iterable[tuple[str, Member | None]], remove_duplicate: bool
) -> Iterator[tuple[str, Member]]:
    seen = set()
    for name, member in named:
        if member is not None and not (remove_duplicate and member in seen):
            seen.add(member)
            yield name, member
