"""Links a plan into an image: one kernel for each phase, whose regions share its blocks."""

from __future__ import annotations

from llvmlite import binding as llvm
from llvmlite import ir

from treadle.compiler.codegen import instructions as code
from treadle.compiler.codegen.instructions import INT64
from treadle.compiler.codegen.values import Value
from treadle.compiler.cuda import hardware
from treadle.compiler.cuda.emit import emit
from treadle.compiler.cuda.hardware import THREADS, WARP
from treadle.compiler.cuda.image import WORD, Image
from treadle.compiler.cuda.mapping import Task, warps
from treadle.compiler.cuda.plan import BlockPlan, Plan
from treadle.compiler.cuda.products import RUN_ALIGNMENT
from treadle.compiler.graph import Graph, Input
from treadle.compiler.loops.kernels import Argument
from treadle.compiler.schedule.arena import host_call, round_up
from treadle.core.devices import CPU

TRIPLE = "nvptx64-nvidia-cuda"
ARCHITECTURE = "sm_75"  # The oldest that CUDA 13 runs on. The driver translates for newer ones.


def ptx_of(source: str) -> str:
    """Compiles LLVM IR to PTX."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(TRIPLE).create_target_machine(ARCHITECTURE, opt=2)
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = TRIPLE, str(machine.target_data)
    module.verify()
    return machine.emit_assembly(module)


class Linker:
    """Writes a plan as one LLVM module, and lays out the header that its kernels take."""

    def __init__(self, graph: Graph, plan: Plan) -> None:
        self.graph, self.plan = graph, plan
        self.module = ir.Module()
        self.functions: dict[Task, ir.Function] = {}
        self.workspace_slot = len(graph.inputs) + len(graph.outputs)
        self.lay_out_header()
        self.steps = [
            host_call(graph, phase[0].region, self.plan.offsets)
            if phase[0].region.on_host
            else self.kernel(number, phase)
            for number, phase in enumerate(self.plan.phases)
        ]

    def image(self) -> Image:
        """Runs LLVM, and gives all that is needed to load the program."""
        ptx, workspace = ptx_of(str(self.module)), self.plan.workspace_bytes
        atomic = [task.kernel.writes[0] for task in self.functions if task.is_atomic]
        repeats = all(write.address.dtype.kind != "f" for write in atomic)
        header = self.uploads, self.sent_bytes, self.fixtures
        return Image(ptx, self.steps, *header, workspace, repeats)

    def lay_out_header(self) -> None:
        """Places the inputs that come from the CPU, and then the fixtures, after the addresses."""
        self.in_header: dict[int, int] = {}  # Offsets, by slot.
        self.uploads = []
        end = (self.workspace_slot + 2) * WORD
        for node in self.graph.nodes:
            if isinstance(node.primitive, Input) and node.device is CPU:
                position, size = node.primitive.position, node.type.size * node.dtype.itemsize
                self.uploads.append((position, end, size))
                self.in_header[position], end = end, end + round_up(size, WORD)
        self.sent_bytes, self.fixtures = end, b""
        # The last fixture says whether a check has failed, and all programs share that one.
        *own, _ = self.plan.lowered.fixtures
        for slot, array in enumerate(own, self.workspace_slot):
            self.in_header[slot] = end + len(self.fixtures)
            self.fixtures += array.tobytes().ljust(round_up(array.nbytes, WORD), b"\0")

    def kernel(self, number: int, phase: list[BlockPlan]) -> int:
        """Defines the phase's kernel, and returns how many blocks it needs."""
        signature = ir.FunctionType(ir.VoidType(), [hardware.GLOBAL])
        self.builder, (self.header,) = code.define(self.module, f"phase_{number}", signature)
        builder = self.builder
        builder.function.calling_convention = "ptx_kernel"
        builder.function.attributes.add("convergent")
        memory = ir.ArrayType(ir.IntType(8), max(WORD, *(x.shared_bytes for x in phase)))
        self.shared = ir.GlobalVariable(self.module, memory, f"shared_{number}", addrspace=3)
        self.shared.linkage, self.shared.align, self.shared.type = (
            "internal",
            RUN_ALIGNMENT,
            hardware.SHARED,
        )
        block, first = hardware.block_number(builder).astype(INT64), 0
        for block_plan in phase:
            blocks, tiling = self.plan.blocks(block_plan), block_plan.region.tiling
            own = block - first
            if short := tiling.extent % tiling.tile:
                self.run_if(own < blocks - 1, block_plan, own * tiling.tile, tiling.tile)
            self.run_if(own < blocks, block_plan, own * tiling.tile, short or tiling.tile)
            first += blocks
        builder.ret_void()
        return first

    def run_if(self, is_ours: Value, block_plan: BlockPlan, start: Value, rows: int) -> None:
        """Emits the block plan for the blocks where `is_ours` holds, which then return.

        The condition is the same for all threads of a block, as its barriers require.
        """
        with self.builder.if_then(is_ours.llvm):
            for stage in block_plan.stages:
                if stage is not block_plan.stages[0]:
                    hardware.barrier(self.builder)
                # Each task starts at the next warp, so that small ones run side by side.
                thread = hardware.thread_number(self.builder)
                for nest in stage:
                    task, arguments = self.plan.call(block_plan, nest, rows)
                    pointers = [self.pointer(x, block_plan, start) for x in arguments]
                    self.call(task, [start.llvm, thread.llvm, *pointers])
                    thread = thread - warps(task) * WARP & THREADS - 1
            self.builder.ret_void()

    def call(self, task: Task, arguments: list[ir.Value]) -> None:
        """Emits a call of the task's function, which is defined on first use."""
        if task not in self.functions:
            name = f"task_{len(self.functions)}"
            self.functions[task] = emit(self.module, name, task, [x.type for x in arguments])
        self.builder.call(self.functions[task], arguments)

    def pointer(self, argument: Argument, block_plan: BlockPlan, first_row: Value) -> ir.Value:
        """Where an argument is: in shared memory, the workspace, the header or a tensor."""
        buffer, offset, per_row, _ = argument
        if buffer in block_plan.offsets:
            return code.advance(self.builder, self.shared, block_plan.offsets[buffer] + offset)
        if buffer.slot is None:
            base, offset = self.address_in(self.workspace_slot), self.plan.offsets[buffer] + offset
        elif buffer.slot in self.in_header:
            base, offset = self.header, self.in_header[buffer.slot] + offset
        else:
            is_flag = buffer.slot >= self.workspace_slot
            base = self.address_in(self.workspace_slot + 1 if is_flag else buffer.slot)
        return code.advance(self.builder, base, first_row * per_row + offset if per_row else offset)

    def address_in(self, slot: int) -> ir.Value:
        """Loads one of the addresses at the start of the header."""
        place = code.advance(self.builder, self.header, slot * WORD)
        return self.builder.load(place, align=WORD, typ=hardware.GLOBAL)
