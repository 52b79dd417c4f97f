"""Turns templates into object code, on several threads."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from llvmlite import ir

from treadle.compiler.cpu import jit
from treadle.compiler.cpu.functions import define
from treadle.compiler.cpu.image import Function
from treadle.compiler.cpu.target import Target
from treadle.compiler.cpu.templates import Template
from treadle.compiler.cpu.together import together
from treadle.core.threads import get_num_threads

# A module costs LLVM about as much as this many characters of IR do, and a function a tenth.
MODULE_OVERHEAD = 8_000


def source_of(names: Mapping[Template, str]) -> str:
    module = ir.Module()
    for template, name in names.items():
        define(module, name, template.form)
    return str(module)


def compile_templates(names: Mapping[Template, str], target: Target) -> list[Function]:
    """The machine code of each template, as a function of the name that is given with it."""
    definitions = {template: _definitions(template, name) for template, name in names.items()}
    modules = _share_out({x: sum(map(len, texts)) for x, texts in definitions.items()})
    sources = [
        "\n".join(dict.fromkeys(text for template in module for text in definitions[template]))
        for module in modules
    ]
    objects = together([functools.partial(jit.object_code, source, target) for source in sources])
    return [
        Function(template.digest, content, names[template])
        for module, content in zip(modules, objects)
        for template in module
    ]


def _definitions(template: Template, name: str) -> list[str]:
    """The IR of its function, and of each thing that the function refers to."""
    module = ir.Module()
    define(module, name, template.form)
    return list(map(str, (*module.global_values, *module.metadata)))


def _share_out(lengths: Mapping[Template, int]) -> list[list[Template]]:
    """A module for each thread, of about equal lengths."""
    count = min(get_num_threads(), len(lengths), 1 + sum(lengths.values()) // MODULE_OVERHEAD // 2)
    modules: list[list[Template]] = [[] for _ in range(count)]
    loads = [0] * count
    for template in sorted(lengths, key=lengths.__getitem__, reverse=True):
        lightest = loads.index(min(loads))
        modules[lightest].append(template)
        loads[lightest] += lengths[template] + MODULE_OVERHEAD // 10
    return modules
