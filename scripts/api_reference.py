"""Writes the manual's API reference as Markdown, from the docstrings that `help()` shows.

It inspects the imported package, since a tool that reads the source would miss what is made on
import: the methods of `Tensor`, the in-place forms, and the functions for 1, 2 and 3 axes.
"""

import inspect
import re
import sys
import textwrap
from collections import defaultdict
from typing import Any

from public_api import MODULES, callables, methods

import treadle

TENSOR_PAGE = "treadle.Tensor"
MOST_UNGROUPED = 40  # A page with more names has a section for each source file.
SIGNATURE_WIDTH = 88
SHORT_NAMES = {"treadle.nn.functional": "F"}

_EXAMPLES = re.compile(r"^Examples:\n((?:    .*\n?)+)", re.MULTILINE)
_QUOTED_NAME = re.compile(r"(?<![`\[])`([A-Za-z_][\w.]*)`")


def titles() -> list[str]:
    """The pages in order: one for each public module, and one for `Tensor`."""
    return [MODULES[0], TENSOR_PAGE, *MODULES[1:]]


def pages() -> dict[str, str]:
    """The Markdown of each page, by its title. A page's file is `<title>.md`."""
    contents = {module: callables(module) for module in MODULES}
    contents[TENSOR_PAGE] = {"Tensor": contents["treadle"].pop("Tensor")}
    public = {x for members in contents.values() for x in members.values()}
    links = _links(contents)
    return {
        title: _linked(_page(title, members, public), links) for title, members in contents.items()
    }


def _page(title: str, members: dict[str, Any], public: set[Any]) -> str:
    if title == TENSOR_PAGE:
        return _entry("Tensor", treadle.Tensor, 1, public)
    parts = [f"# {title}", _text(sys.modules[title])]
    if len(members) <= MOST_UNGROUPED:
        parts += [_entry(name, members[name], 2, public) for name in sorted(members, key=str.lower)]
        return "\n\n".join(parts)
    sections = defaultdict(list)
    for name in sorted(members, key=str.lower):
        source = members[name].__module__.rpartition(".")[2].replace("_", " ").capitalize()
        sections[source].append(_entry(name, members[name], 3, public))
    for source, entries in sorted(sections.items()):
        parts += [f"## {source} {{ #section-{source.replace(' ', '-')} }}", *entries]
    return "\n\n".join(parts)


def _entry(path: str, value: Any, level: int, public: set[Any]) -> str:
    """A heading, a signature and the docstring; for a class, then the same for each method."""
    name = path.rpartition(".")[2]
    parts = [f"{'#' * level} `{name}` {{ #{path} }}", _signature(path, value), _text(value)]
    if inspect.isclass(value):
        bases = [base for base in value.__mro__[1:] if base in public]
        parts += [f"It also has the methods of `{base.__name__}`." for base in bases[:1]]
        for method in methods(value):
            member = getattr(value, method)
            is_inherited = any(member is getattr(base, method, None) for base in bases)
            if member.__doc__ and not is_inherited:
                parts.append(_entry(f"{path}.{method}", member, level + 1, public))
    return "\n\n".join(parts)


def _signature(path: str, value: Any) -> str:
    """The call without annotations, as a block of code. A method leaves out its instance."""
    if isinstance(value, property):
        return f"```python\n{path}\n```"
    has_init = inspect.isclass(value) and inspect.isfunction(value.__init__)
    try:
        signature = inspect.signature(value.__init__ if has_init else value)
    except ValueError:  # A subclass of a built-in type, such as an exception.
        return ""
    is_method = "." in path and inspect.isfunction(value) and not _is_static(value)
    parameters = [
        each.replace(annotation=each.empty, default=_Shown.of(each.default))
        for each in list(signature.parameters.values())[has_init or is_method :]
    ]
    call = f"{path}{inspect.Signature(parameters)}"
    return f"```python\n{textwrap.fill(call, SIGNATURE_WIDTH, subsequent_indent='    ')}\n```"


def _is_static(function: Any) -> bool:
    owner, _, name = function.__qualname__.rpartition(".")
    cls = getattr(sys.modules[function.__module__], owner, None)
    return isinstance(inspect.getattr_static(cls, name, None), staticmethod)


class _Shown(str):
    """Prints in place of a default value whose own `repr` holds an address."""

    __repr__ = str.__str__

    @classmethod
    def of(cls, default: Any) -> Any:
        is_ugly = default is not inspect.Parameter.empty and repr(default).startswith("<")
        return cls(getattr(default, "__name__", "...")) if is_ugly else default


def _text(value: Any) -> str:
    """A docstring, with its `Examples:` section as a block of code."""
    return _EXAMPLES.sub(
        lambda found: f"```pycon\n{textwrap.dedent(found[1]).rstrip()}\n```\n",
        inspect.getdoc(value) or "",
    )


def _links(contents: dict[str, dict[str, Any]]) -> dict[str, str]:
    """Where each name that a docstring may quote is described, such as `F.relu` or `Adam`."""
    links = {f"Tensor.{x}": f"{TENSOR_PAGE}.md#Tensor.{x}" for x in methods(treadle.Tensor)}
    for title, members in contents.items():
        prefix = SHORT_NAMES.get(title, title.rpartition(".")[2])
        for name, value in members.items():
            links.setdefault(f"{prefix}.{name}", f"{title}.md#{name}")
            if inspect.isclass(value) and name[0].isupper():
                links.setdefault(name, f"{title}.md#{name}")
    return links


def _linked(page: str, links: dict[str, str]) -> str:
    def link(found: re.Match[str]) -> str:
        return f"[{found[0]}]({links[found[1]]})" if found[1] in links else found[0]

    lines = page.splitlines()
    return "\n".join(x if x.startswith("#") else _QUOTED_NAME.sub(link, x) for x in lines)
