"""Loading code does not depend on the platform, or on where the address space has room."""

import subprocess
import sys
from pathlib import Path

import pytest

# The only free page is gigabytes from the next, as beside a mapped data set or a GPU's memory.
PROGRAM = """
import mmap
from treadle.compiler.cpu import jit, target

def reserve(size):
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, prot=0)

source = '''
declare double @cbrt(double)
define double @scale(double %x) {
  %root = call double @cbrt(double %x)
  %scaled = fmul double %root, 1.25
  ret double %scaled
}'''
code = jit.object_code(source, target.current())
jit.Library([code], target.current())
hole, *others = [reserve(size) for size in (4096, 8 << 30, *[4096] * 20_000)]
hole.close()
print(jit.Library([code], target.current()).address("scale") > 0)
"""


# Nothing here is run, so the C library and Python can be said to lie beyond any branch's reach.
FOREIGN_PROGRAM = """
import sys
from llvmlite import binding
from tests.compiler.steps import traced_step
from treadle.compiler.cpu import bridge, checking, jit, protocol, target
from treadle.compiler.pipeline import CpuPipeline

triple, cpu, lanes, registers, prefix = sys.argv[1:]
foreign = target.Target(triple, cpu, "", int(lanes), int(registers))
graph, _ = traced_step("tabular:batch=67")
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
for name in (*protocol.PYTHON_API, "bzero", "memcpy", "memmove", "memset", "__chkstk"):
    binding.add_symbol(prefix + name, 1 << 60)

image = CpuPipeline(graph, foreign, threads=2).link().image()
shared = [jit.object_code(x, foreign) for x in (bridge.source(foreign), checking.source())]
library = jit.Library([*image.objects, *shared], foreign)
names = ["call", "serve", "check", *(f"kernel_{number}" for number in range(image.kernels))]
print(all(map(library.address, names)), image.objects[0][:4].hex())
"""
ELF, MACH_O = "7f454c46", "cffaedfe"


@pytest.mark.parametrize(
    ("arguments", "magic"),
    [
        (["x86_64-pc-windows-msvc", "haswell", "8", "16", ""], ELF),
        (["arm64-apple-darwin23.0.0", "apple-m1", "4", "32", "_"], MACH_O),
    ],
    ids=["windows", "apple"],
)
def test_code_for_another_platform_loads(arguments, magic):
    """In a process of its own, since LLVM aborts at a relocation that it cannot make."""
    command = [sys.executable, "-c", FOREIGN_PROGRAM, *arguments]
    output = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2])
    assert output.split() == ["True", magic]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX's mmap")
def test_code_stays_within_reach_of_its_constants():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True) == "True\n"
