"""From LLVM IR to object code, and from object code to addresses that can be called.

The IR is already vectorised and hoisted, so it skips LLVM's optimiser: that would only add time.
"""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from llvmlite import binding as llvm
from llvmlite.binding import ffi

from treadle.compiler.cpu.target import Target

# The loader reserves writable memory only for an object that has some, but then needs a few words
# of it for the address of each C function that is called, such as `memset`.
_ROOM = "\n@room = internal global [256 x i8] zeroinitializer\n"
_AS_OBJECT = 1  # And not as assembly.

# A machine's first module takes a millisecond longer, so they are kept. One thread uses each.
_idle_machines: dict[Target, list[llvm.TargetMachine]] = defaultdict(list)


def object_code(source: str, target: Target) -> bytes:
    """Several threads can be in here at once.

    llvmlite holds one lock around every call, for the sake of LLVM's global context. A module with
    a context and a machine of its own needs none, so the long call goes to the C function itself.
    """
    module, idle = _parse(source + _ROOM, target), _idle_machines[target]
    try:
        machine = idle.pop()
    except IndexError:
        machine = _machine(target)
    locked = ffi.lib.LLVMPY_TargetMachineEmitToMemory
    with ffi.OutputString() as error:
        if not (buffer := getattr(locked, "_cfn", locked)(machine, module, _AS_OBJECT, error)):
            raise RuntimeError(str(error))
    idle.append(machine)
    try:
        start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def provide(name: str, function: Any) -> None:
    """Lets code that is loaded from now on call a ctypes function by this name."""
    llvm.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)


def assembly(source: str, target: Target) -> str:
    return _machine(target).emit_assembly(_parse(source, target))


class Library:
    """Object code in executable memory, for as long as this object lives."""

    def __init__(self, objects: Iterable[bytes], target: Target) -> None:
        # In the global context: the collector could free a private one before the engine.
        empty = llvm.parse_assembly("")
        empty.triple = _triple(target)
        # With one reservation for each object, since code cannot reach constants 2 GB away.
        self._engine = llvm.create_mcjit_compiler(empty, _machine(target), use_lmm=True)
        self._engine.remove_module(empty)  # Compiling even that would take a millisecond.
        for code in objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return self._engine.get_function_address(name)


def _parse(source: str, target: Target) -> llvm.ModuleRef:
    # A context of its own, since LLVM frees constants and types only with their context.
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple = _triple(target)
    module.verify()
    return module


def _triple(target: Target) -> str:
    """On Windows it asks for ELF objects, since the loader cannot relocate COFF ones."""
    return f"{target.triple}-elf" if "windows" in target.triple else target.triple


def _code_model(target: Target) -> str:
    """The small model where the loader adds a stub for each call that is out of a branch's reach.

    It adds none to Mach-O objects for Arm, whose branches reach 128 MB. In the large model such an
    object calls the C library and Python through a table of addresses instead.
    """
    return "large" if "apple" in target.triple else "small"


def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_native_target()  # The others would take 9 MB more.
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(_triple(target)).create_target_machine(
        target.cpu, target.features, opt=1, reloc="pic", codemodel=_code_model(target), jit=True
    )
