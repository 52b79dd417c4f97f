"""The processors that code can be exported for."""

from __future__ import annotations

import re
from typing import NamedTuple

from llvmlite import binding as llvm

from treadle.compiler.cpu.target import Target, current

TargetName = str | tuple[str, str] | None


class Processor(NamedTuple):
    lanes: int
    registers: int
    features: str = ""


class Family(NamedTuple):
    architectures: str  # A pattern for the first part of a triple.
    processors: dict[str, Processor]  # The first is the default.
    pointer_bits: int = 64


# A Cortex-M has no vectors. LLVM spells out each one in four of its 32 float registers.
_SCALAR = Processor(lanes=4, registers=8)
_SINGLE_PRECISION = _SCALAR._replace(features="-fp64")  # Float64 is optional there.

# LLVM ignores a processor that it does not know, or ends the process, so they are listed.
FAMILIES = (
    Family(
        "x86_64",
        {
            "x86-64": Processor(4, 16),
            "x86-64-v2": Processor(4, 16),
            "x86-64-v3": Processor(8, 16),
            "x86-64-v4": Processor(16, 32),
        },
    ),
    Family("aarch64|arm64", {"generic": Processor(4, 32)}),
    Family("thumbv6m", {"cortex-m0": _SCALAR, "cortex-m0plus": _SCALAR}, 32),
    Family("thumbv7m", {"cortex-m3": _SCALAR}, 32),
    Family("thumbv7em", {"cortex-m4": _SCALAR, "cortex-m7": _SINGLE_PRECISION}, 32),
    Family(r"thumbv8m\.main", {"cortex-m33": _SCALAR}, 32),
    Family("wasm32", {"generic": Processor(4, 16, "+simd128"), "mvp": _SCALAR}, 32),
)

_LARGE_BLOCKS, _SMALL_BLOCKS = (16, 4, 1), (1,)


class Platform(NamedTuple):
    target: Target
    pointer_bits: int

    @property
    def is_microcontroller(self) -> bool:
        return self.target.triple.startswith("thumb")

    @property
    def block_sizes(self) -> tuple[int, ...]:
        """A microcontroller has little room for more code, and no cache for it to make use of."""
        return _SMALL_BLOCKS if self.is_microcontroller else _LARGE_BLOCKS

    def machine(self) -> llvm.TargetMachine:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target = self.target
        relocation = "pic" if self.pointer_bits == 64 else "static"
        return llvm.Target.from_triple(target.triple).create_target_machine(
            target.cpu, target.features, opt=2, reloc=relocation, codemodel="default"
        )


def platform_for(name: TargetName) -> Platform:
    """The host, or a triple such as `aarch64-linux-gnu`, or a triple and a processor."""
    if name is None:
        return Platform(current(), 64)
    match name:
        case str(triple):
            cpu = None
        case (str(triple), str(cpu)):
            pass
        case _:
            raise TypeError(
                f"deploy.export: target must be a triple or (triple, processor): {name!r}"
            )
    family = next((x for x in FAMILIES if re.fullmatch(_pattern(x), triple)), None)
    if family is None:
        known = ", ".join(x.architectures.replace("\\", "").replace("|", ", ") for x in FAMILIES)
        raise ValueError(
            f"deploy.export: {triple!r} is not a supported triple, such as 'aarch64-linux-gnu', "
            f"'thumbv7em-none-eabihf' or 'wasm32-unknown-unknown'; the architectures are {known}"
        )
    cpu = next(iter(family.processors)) if cpu is None else cpu
    if cpu not in family.processors:
        known = ", ".join(family.processors)
        raise ValueError(f"deploy.export: the processors of {triple} are {known}, not {cpu!r}")
    lanes, registers, features = family.processors[cpu]
    if triple.endswith("-eabi"):  # The program may not have switched the FPU on.
        features = "+soft-float,-fpregs"
    return Platform(Target(_in_full(triple), cpu, features, lanes, registers), family.pointer_bits)


def _pattern(family: Family) -> str:
    if family.architectures.startswith("thumb"):
        has_fpu = family.architectures not in ("thumbv6m", "thumbv7m")
        systems = "none-eabi(hf)?" if has_fpu else "none-eabi"
    elif family.pointer_bits == 32:
        systems = r"unknown|wasi\w*|emscripten"
    else:
        systems = (
            r"linux(-gnu|-musl|-android\d*)?|windows-(msvc|gnu)|none(-elf)?"
            r"|(darwin|macosx?|ios|freebsd)[\d.]*"
        )
    return rf"({family.architectures})(-unknown|-pc|-apple|-w64)?-({systems})"


def _in_full(triple: str) -> str:
    """With a vendor, since LLVM reads the parts by their positions."""
    architecture, rest = triple.split("-", 1)
    has_vendor = rest.startswith(("unknown-", "pc-", "apple-", "w64-"))
    return triple if has_vendor else f"{architecture}-unknown-{rest}"
