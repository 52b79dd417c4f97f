"""`export`: traces a function, takes it through the compiler, and writes the two files."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from treadle.compiler.collector import collector_paused
from treadle.compiler.cpu.linker import Linker
from treadle.compiler.cpu.target import Target
from treadle.compiler.graph import Graph
from treadle.compiler.loops.nests import Apply
from treadle.compiler.pipeline import CpuPipeline
from treadle.deploy.blocks import choose_blocks
from treadle.deploy.header import header
from treadle.deploy.interface import interface_of
from treadle.deploy.objects import object_file
from treadle.deploy.targets import TargetName, platform_for
from treadle.deploy.weights import freeze_weights
from treadle.exporting.function import Capture, Function
from treadle.serialization.atomic import atomic_write

NAME = "deploy.export"


def export(
    fn: Callable[..., Any], args: Any, path: str | os.PathLike[str], target: TargetName = None
) -> None:
    """Writes a module in evaluation mode, or a function, as `path.o` and `path.h` for a C program.

    `args` is an example: a tuple of arguments, or the only one. Each tensor in it becomes an
    input. A function that treats each row alone takes any number of rows, and any other takes the
    example's. Tensors that it updates, as a training step does, go in a struct that the caller
    owns; here they stay as they are.

    `target` is this computer by default, or else a triple such as `"aarch64-linux-gnu"`, or a
    triple and a processor such as `("thumbv7em-none-eabihf", "cortex-m4")`.
    """
    if not callable(fn):
        raise TypeError(f"{NAME}: expected a function or a module, got {type(fn).__name__}")
    stem, platform = _stem(path), platform_for(target)
    function = Function(NAME, fn, args if isinstance(args, tuple) else (args,), {}, may_train=True)
    example = function.capture(function.types)
    if not example.graph.outputs and not example.graph.stores:
        raise TypeError(f"{NAME}: the function must return tensors, or update some")
    blocks = choose_blocks(function, example, platform.block_sizes)
    interface = interface_of(stem.name, function.argument_names, blocks)
    with collector_paused():
        programs = {
            rows: _link(graph, blocks.example, platform.target)
            for rows, graph in blocks.graphs.items()
        }
        content, scratch_bytes = object_file(programs, interface, platform)
    text = header(interface, scratch_bytes, platform.target, blocks.example.graph.checks)
    with atomic_write(f"{stem}.h") as header_file, atomic_write(f"{stem}.o") as code_file:
        header_file.write(text.encode("ascii"))
        code_file.write(content)


def _stem(path: str | os.PathLike[str]) -> Path:
    stem = Path(path)
    if os.fspath(path).endswith(("/", os.sep)) or stem.name in ("", ".."):
        raise ValueError(f"{NAME}: the path must end with a name for the files, got {path!r}")
    return stem.with_suffix("") if stem.suffix in (".o", ".h") else stem


def _link(graph: Graph, example: Capture, target: Target) -> Linker:
    arrays = enumerate(example.arrays, example.arguments)
    weights = {position: array for position, array in arrays if position not in graph.stores}
    pipeline = CpuPipeline(freeze_weights(graph, weights, target.lanes), target, threads=1)
    for nest in pipeline.nests.nests:
        if nest.on_host and isinstance(call := nest.statements[0].value, Apply):
            place = f" at {nest.source}" if nest.source else ""
            raise NotImplementedError(
                f"{NAME}: {call.primitive}{place} runs in NumPy, so it has no code to export"
            )
    return pipeline.link()
