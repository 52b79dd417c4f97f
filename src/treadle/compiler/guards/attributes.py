"""Follows the names that a call spells on instances, modules and classes."""

from __future__ import annotations

import abc
import collections
import functools
import types
from typing import TYPE_CHECKING, Any

from treadle.compiler.cpu.protocol import Test
from treadle.compiler.guards import allowed
from treadle.compiler.guards.found import ABSENT, Found, Unprovable
from treadle.compiler.guards.structure import attributes_of, global_of, namespace_of
from treadle.compiler.guards.table import TYPE_OFFSET, Origin, slot_offset, version_offset, word_at
from treadle.core.random import Generator
from treadle.core.state import TensorState

if TYPE_CHECKING:
    from treadle.compiler.guards.reach import Reach

_VERSION_TAG_BITS = 0xFFFFFFFF  # The tag is the low half of its word.
_RULE_NAMES = ("forward", "backward", "setup_context")  # What autograd calls of a `Function`.
_INERT_MEMBERS = (types.GetSetDescriptorType, type(collections.namedtuple("Pair", "x").x))  # type: ignore[attr-defined]


def follow_instance(reach: Reach, found: Found) -> None:
    """Guards which attributes an object has, and follows each spelled name among them."""
    value, place, origin, expression = found
    kind = type(value)
    if (
        found.expression is None
        and kind.__flags__ & allowed.IS_HEAP_TYPE
        and kind is not TensorState._concrete
    ):
        reach.table.expect(place, TYPE_OFFSET, origin, id(kind))
    registers = attributes_of(reach.table, found)
    namespace = dict(namespace_of(value)) if registers else {}
    followed = set()

    def follow(name: str, line: str) -> None:
        if name in followed:
            return
        followed.add(name)
        inner = Origin(f"{origin.label}.{name}", line)
        taken = expression and f"getattr({expression}, {reach.name_of(name)})"
        member = _class_member(kind, name)
        if type(member) is types.MemberDescriptorType and allowed.is_python_class(kind):
            if isinstance(value, TensorState):
                raise Unprovable(f"the private attribute {inner.label}", line)
            try:
                held = member.__get__(value)
            except AttributeError:
                held = ABSENT
            reach.value(held, reach.table.read(place, slot_offset(member), inner), inner, taken)
        elif name in registers:
            reach.value(namespace[name], registers[name], inner, taken)

    # C code shows and compares all of a namespace, and the library reads these of its own.
    implied = list(namespace) if isinstance(value, types.SimpleNamespace) else []
    implied += ["_state"] * (kind is Generator) + ["_hooks"] * isinstance(value, TensorState)
    implied += ["__wrapped__"] * (getattr(kind, "__module__", "") == "treadle.compiler.compiled")
    for name in implied:
        follow(name, origin.line)
    if kind.__module__ != "treadle.compiler.compiled":
        reach.names.add_follower(follow)


def follow_module(reach: Reach, module: types.ModuleType, origin: Origin) -> None:
    """Follows each spelled name among a module's globals."""
    follow = functools.partial(_follow_global, reach, module, origin)
    follow("__getattr__", origin.line)
    reach.names.add_follower(follow)


def _follow_global(reach: Reach, module: Any, origin: Origin, name: str, line: str) -> None:
    inner = Origin(f"{origin.label}.{name}", line)
    value, place = global_of(reach.table, vars(module), name, inner)
    if value is not ABSENT:
        reach.value(value, place, inner)


def follow_class(reach: Reach, kind: type, origin: Origin) -> None:
    """Guards that a class is unchanged, and follows its special methods and each spelled name."""
    if kind.__module__ == "typing":
        return
    if not allowed.is_python_class(kind):
        raise Unprovable(f"the extension type {kind.__qualname__}", origin.line)
    hasattr(kind, "__doc__"), hasattr(kind, "_")  # A lookup gives it a tag.
    if not (version := word_at(kind, version_offset())) & _VERSION_TAG_BITS:
        raise Unprovable(f"the class {kind.__name__}, which keeps changing", origin.line)
    origin = Origin(f"the class {kind.__name__}", origin.line)
    reach.table.expect(reach.table.constant(id(kind)), version_offset(), origin, version)
    reach.fixed(type(kind), origin)
    if isinstance(kind, abc.ABCMeta) and reach.is_first("registry"):
        token, getter = abc.get_cache_token(), reach.table.constant(id(abc.get_cache_token))
        reach.table.read(
            getter, 0, origin, Test.EQUAL, reach.table.hold(token), "PyObject_CallNoArgs"
        )
    # `super()` can reach a member that a subclass hides.
    namespaces = [
        dict(vars(each)) for each in kind.__mro__ if each.__flags__ & allowed.IS_HEAP_TYPE
    ]

    def follow(name: str, line: str, is_visible: bool = True) -> None:
        for namespace in namespaces:
            if name in namespace:
                inner = Origin(f"{kind.__name__}.{name}", line)
                _follow_member(reach, namespace[name], inner, is_visible)

    for name in {name for namespace in namespaces for name in namespace if name[:2] == "__"}:
        member = _class_member(kind, name)
        if callable(member) or isinstance(member, staticmethod | classmethod | property):
            follow(name, origin.line, is_visible=False)
    for name in _RULE_NAMES if _class_member(kind, "setup_context") is not ABSENT else ():
        follow(name, origin.line, is_visible=False)
    reach.names.add_follower(follow)


def _follow_member(reach: Reach, member: Any, origin: Origin, is_visible: bool) -> None:
    if type(member) in (staticmethod, classmethod):
        reach.fixed(member.__func__, origin, is_visible)
    elif type(member) is property:
        for accessor in (member.fget, member.fset, member.fdel):
            reach.fixed(accessor, origin, is_visible=False)
    elif not isinstance(member, (*_INERT_MEMBERS, types.MemberDescriptorType)):
        reach.fixed(member, origin, is_visible)


def _class_member(kind: type, name: str) -> Any:
    return next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), ABSENT)
