"""Links exported objects into a program, and runs it here, under qemu or in Node.js."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

STRICT = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
FILL = 0xFF  # Of scratch memory, of outputs, and of the margins after them. It reads as NaN.
MARGIN = 64


class Call(NamedTuple):
    """`outputs` are arrays of the types to expect."""

    name: str
    inputs: list
    outputs: list
    rows: int


class Result(NamedTuple):
    status: int
    outputs: list
    state: bytes


def needs(*programs):
    for program in programs:
        if shutil.which(program) is None:
            pytest.skip(f"needs {program}")


def shell(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 and "warning" not in done.stderr, done.stdout + done.stderr
    return done.stdout


def header_of(folder, name):
    return Path(folder, f"{name}.h").read_text()


def scratch_bytes(folder, name):
    return int(re.search(r"_SCRATCH_BYTES (\d+)", header_of(folder, name))[1])


def state_bytes(folder, name):
    fields = re.findall(r"^    (\w+) tensor_\w+\[(\d+)\];", header_of(folder, name), re.M)
    kinds = {"float": "float32", "double": "float64"}
    return sum(np.dtype(kinds.get(kind, kind[:-2])).itemsize * int(n) for kind, n in fields)


def run(folder, calls, target=None):
    """Each call writes its status, its outputs and scratch with their margins, and its state."""
    triple = "" if target is None else target if isinstance(target, str) else target[0]
    names = list(dict.fromkeys(call.name for call in calls))
    objects = [f"{name}.o" for name in names]
    if triple.startswith("wasm"):
        _run_in_node(folder, calls, objects)
    elif triple.startswith("thumb"):
        _run_on_board(folder, _c_source(folder, names, calls), objects, *target)
    else:
        emulated = triple.startswith("aarch64")
        compiler, emulator = (
            ("aarch64-linux-gnu-gcc", ["qemu-aarch64"]) if emulated else ("gcc", [])
        )
        needs(compiler, *emulator)
        Path(folder, "main.c").write_text(_c_source(folder, names, calls) + _HOSTED)
        shell(folder, compiler, *STRICT, *["-static"] * emulated, "main.c", *objects, "-o", "main")
        shell(folder, *emulator, "./main")
    with Path(folder, "results").open("rb") as file:
        return [_read_result(file, folder, call) for call in calls]


def _read_result(file, folder, call):
    status, outputs = int.from_bytes(file.read(4), "little"), []
    for like in call.outputs:
        outputs.append(np.frombuffer(file.read(like.nbytes), like.dtype).reshape(like.shape))
        assert file.read(MARGIN) == bytes([FILL] * MARGIN), "it wrote past an output"
    assert file.read(MARGIN) == bytes([FILL] * MARGIN), "it wrote past its scratch memory"
    return Result(status, outputs, file.read(state_bytes(folder, call.name)))


def _c_source(folder, names, calls):
    lines = [f'#include "{name}.h"' for name in names] + [_HELPERS]
    stateful = [name for name in names if state_bytes(folder, name)]
    lines += [f"static {name}_state state_of_{name};" for name in stateful]
    lines += ["static void run_all(void) {", *(f"{x}_init(&state_of_{x});" for x in stateful)]
    for name, inputs, outputs, rows in calls:
        size = f"{name.upper()}_SCRATCH_BYTES"
        lines.append("{")
        for i, array in enumerate(inputs):
            words = np.frombuffer(array.tobytes() + bytes(8 - array.nbytes % 8), "<u8")
            lines.append(f"static uint64_t in{i}[] = {{{','.join(map(hex, words))}}};")
        for i, array in enumerate(outputs):
            lines.append(f"static uint64_t out{i}[{array.nbytes + MARGIN} / 8 + 1];")
            lines.append(f"fill(out{i}, sizeof out{i});")
        arguments = [f"&state_of_{name}"] * (name in stateful)
        arguments += [f"(void *)in{i}" for i in range(len(inputs))]
        arguments += [f"(void *)out{i}" for i in range(len(outputs))]
        lines += [
            f"static char scratch[1 + {size} + {MARGIN}];",
            "fill(scratch, sizeof scratch);",
            f"int32_t status = {name}_run({', '.join(arguments)}, {rows}, scratch + 1);",
            "emit(&status, 4);",
            *(f"emit(out{i}, {x.nbytes + MARGIN});" for i, x in enumerate(outputs)),
            f"emit(scratch + 1 + {size}, {MARGIN});",
            *[f"emit(&state_of_{name}, {state_bytes(folder, name)});"] * (name in stateful),
            "}",
        ]
    return "\n".join([*lines, "}"])


_HELPERS = f"""
static void emit(const void *bytes, size_t count);
static void fill(void *bytes, size_t count) {{
    while (count--) ((volatile unsigned char *)bytes)[count] = {FILL};
}}"""

_HOSTED = """
#include <stdio.h>
static FILE *results;
static void emit(const void *bytes, size_t count) { fwrite(bytes, 1, count, results); }
int main(void) { results = fopen("results", "wb"); run_all(); return fclose(results); }
"""

# No C library: a table of vectors, and Arm's semihosting calls to write a file and to stop.
_BARE_METAL = """
enum { OPEN = 1, WRITE = 5, EXIT = 0x18, WRITE_BINARY = 5, SUCCESS = 0x20026 };
static uintptr_t results;
static uintptr_t ask_host(uintptr_t operation, const void *argument) {
    register uintptr_t r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}
static void emit(const void *bytes, size_t count) {
    uintptr_t block[] = {results, (uintptr_t)bytes, count};
    ask_host(WRITE, block);
}
void reset(void) {
    static const uintptr_t block[] = {(uintptr_t)"results", WRITE_BINARY, 7};
#ifdef __ARM_FP
    *(volatile uint32_t *)0xE000ED88 |= 0xF << 20; /* Switches the FPU on. */
    __asm__ volatile("dsb; isb");
#endif
    results = ask_host(OPEN, block);
    run_all();
    ask_host(EXIT, (void *)SUCCESS);
}
static void fault(void) { ask_host(EXIT, 0); }
__attribute__((section(".vectors"), used))
static const uintptr_t vectors[] = {0x20010000, (uintptr_t)reset, 0, (uintptr_t)fault};
"""
_BOARDS = {"cortex-m4": "mps2-an386", "cortex-m7": "mps2-an500"}


def _run_on_board(folder, source, objects, triple, cpu):
    needs("arm-none-eabi-gcc", "qemu-system-arm")
    Path(folder, "main.c").write_text(source + _BARE_METAL)
    floats = "hard" if triple.endswith("hf") else "soft"
    shell(
        folder,
        *["arm-none-eabi-gcc", *STRICT, f"-mcpu={cpu}", f"-mfloat-abi={floats}", "-ffreestanding"],
        *["-nostdlib", "-Wl,--section-start=.vectors=0,-Ttext=0x400,-e,reset,-z,noexecstack"],
        *["main.c", *objects, "-lgcc", "-o", "main"],
    )
    board = _BOARDS.get(cpu, "mps2-an385")  # A Cortex-M3, which also runs the code of an M0.
    shell(
        folder,
        *["qemu-system-arm", "-M", board, "-display", "none", "-monitor", "none"],
        *["-serial", "none", "-semihosting", "-kernel", "main"],
    )


_NODE = f"""
const fs = require("fs");
const wasm = new WebAssembly.Instance(new WebAssembly.Module(fs.readFileSync("main.wasm"))).exports;
const bytes = () => new Uint8Array(wasm.memory.buffer);
function allocate(size) {{
    const at = wasm.memory.grow(1 + ((size + {MARGIN}) >> 16)) << 16;
    bytes().fill({FILL}, at);
    return at;
}}
const states = {{}}, results = [];
const emit = (at, size) => results.push(bytes().slice(at, at + size));
for (const call of JSON.parse(fs.readFileSync("calls.json"))) {{
    if (call.state && !states[call.name])
        wasm[call.name + "_init"](states[call.name] = allocate(call.state));
    const inputs = call.inputs.map(hex => {{
        const at = allocate(hex.length / 2);
        bytes().set(Buffer.from(hex, "hex"), at);
        return at;
    }});
    const outputs = call.outputs.map(allocate), scratch = allocate(call.scratch + 1) + 1;
    const state = call.state ? [states[call.name]] : [];
    const status = wasm[call.name + "_run"](...state, ...inputs, ...outputs, call.rows, scratch);
    results.push(new Uint8Array([status, 0, 0, 0]));
    outputs.forEach((at, i) => emit(at, call.outputs[i] + {MARGIN}));
    emit(scratch + call.scratch, {MARGIN});
    state.forEach(at => emit(at, call.state));
}}
fs.writeFileSync("results", Buffer.concat(results));
"""


def _run_in_node(folder, calls, objects):
    needs("wasm-ld", "node")
    shell(folder, "wasm-ld", "--no-entry", "--export-dynamic", *objects, "-o", "main.wasm")
    described = [
        {
            "name": name,
            "inputs": [array.tobytes().hex() for array in inputs],
            "outputs": [array.nbytes for array in outputs],
            "rows": rows,
            "scratch": scratch_bytes(folder, name),
            "state": state_bytes(folder, name),
        }
        for name, inputs, outputs, rows in calls
    ]
    Path(folder, "calls.json").write_text(json.dumps(described))
    Path(folder, "main.js").write_text(_NODE)
    shell(folder, "node", "main.js")
