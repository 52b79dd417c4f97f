"""Shows what the compiler made of a graph. Each back end adds its schedule and its code."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.compiler.graph import drawing

if TYPE_CHECKING:
    from treadle.compiler.loops.nests import Nest
    from treadle.compiler.pipeline import Pipeline


class Report(ABC):
    """Prints as the graph and its schedule. The later stages are there on request."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.traced, self.graph = pipeline, pipeline.traced, pipeline.graph
        self.rewrites = pipeline.fired
        self.printer = pipeline.nests.printer()

    @abstractmethod
    def llvm_ir(self) -> str:
        """The kernels, before LLVM compiles them."""

    @abstractmethod
    def assembly(self) -> str:
        """The kernels as the processor's assembly language, or as PTX."""

    @abstractmethod
    def schedule(self) -> str:
        """Each region of each phase, with its nests."""

    @abstractmethod
    def _regions(self) -> str:
        """A few words that count the regions and phases."""

    @abstractmethod
    def _resources(self) -> str:
        """Lines on the size of the code and of its memory."""

    def dot(self) -> str:
        """The simplified graph, for Graphviz."""
        return drawing.dot(self.graph)

    def summary(self) -> str:
        """One line on the size of the program."""
        return f"{len(self.graph.nodes)} nodes, {self._regions()}"

    def _nest_lines(self, nest: Nest, loops: str) -> Iterator[str]:
        """A nest in `schedule`: how its `loops` run and the user's line, then its statements."""
        yield f"  {with_source(loops, nest)}"
        yield from (f"      {line}" for line in self.printer.statements(nest))

    def __str__(self) -> str:
        fired = ", ".join(f"{count} {rule}" for rule, count in self.rewrites.items())
        return (
            f"Graph: {len(self.traced.nodes)} nodes traced, {len(self.graph.nodes)} simplified\n"
            f"{self.graph}\nRewrites: {fired or 'none'}\n\n"
            f"Schedule: {self._regions()}\n{self.schedule()}\n\n{self._resources()}"
        )

    __repr__ = __str__


def with_source(text: str, nest: Nest) -> str:
    """`text`, followed by the file and line of the user's code behind the nest."""
    return f"{text}  {Path(nest.source).name}".rstrip()
