"""Turns templates into object code, on several threads."""

from __future__ import annotations

from collections.abc import Mapping
from queue import SimpleQueue

from llvmlite import ir

from treadle.compiler.cpu import jit
from treadle.compiler.cpu.functions import define
from treadle.compiler.cpu.image import Function
from treadle.compiler.cpu.target import Target
from treadle.compiler.cpu.templates import Template
from treadle.compiler.cpu.together import together
from treadle.core.threads import get_num_threads

# A module costs LLVM about as much as a small function does.
FEWEST_TEMPLATES_PER_MODULE = 3
FEWEST_TEMPLATES_PER_THREAD = 2


def source_of(names: Mapping[Template, str]) -> str:
    module = ir.Module()
    for template, name in names.items():
        define(module, name, template.form)
    return str(module)


def compile_templates(names: Mapping[Template, str], target: Target) -> list[Function]:
    """The machine code of each template, as a function of the name that is given with it.

    The calling thread writes the IR. The others compile what it has written, while it goes on.
    """
    threads = max(1, min(get_num_threads(), len(names) // FEWEST_TEMPLATES_PER_THREAD))
    written: SimpleQueue[Template | None] = SimpleQueue()  # It ends with None for each thread.
    definitions: dict[Template, list[str]] = {}
    objects: dict[Template, bytes] = {}

    def compile_module(templates: list[Template]) -> None:
        source = "\n".join(dict.fromkeys(text for x in templates for text in definitions[x]))
        objects.update(dict.fromkeys(templates, jit.object_code(source, target)))

    def compile_written() -> None:
        """Modules get smaller towards the end, so that the threads finish together."""
        module: list[Template] = []
        while template := written.get():
            module.append(template)
            left = len(definitions) - len(objects)
            if len(module) >= max(FEWEST_TEMPLATES_PER_MODULE, left / (2 * threads - 1)):
                compile_module(module)
                module = []
        if module:
            compile_module(module)

    def write() -> None:
        try:
            for template, name in names.items():
                definitions[template] = _definitions(template, name)
                written.put(template)
        finally:
            for _ in range(2 * threads):  # A job that fails is run twice.
                written.put(None)
        compile_written()

    together([write, *[compile_written] * (threads - 1)])
    if lost := [template for template in names if template not in objects]:
        compile_module(lost)  # Another thread met an error, and the caller must see it.
    return [Function(x.digest, objects[x], name) for x, name in names.items()]


def _definitions(template: Template, name: str) -> list[str]:
    """The IR of its function, and of each thing that the function refers to."""
    module = ir.Module()
    define(module, name, template.form)
    return list(map(str, (*module.global_values, *module.metadata)))
