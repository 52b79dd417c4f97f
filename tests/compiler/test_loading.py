"""Loading code does not depend on where the address space has room."""

import subprocess
import sys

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


def test_code_stays_within_reach_of_its_constants():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True) == "True\n"
