"""The processor to generate code for."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass, replace
from pathlib import Path

from llvmlite import binding as llvm


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    lanes: int  # float32 values in a vector
    registers: int
    l1_bytes: int = 32 << 10
    l2_bytes: int = 1 << 20

    @property
    def has_mask_registers(self) -> bool:
        """With AVX-512, a mask that is known only at run time costs nothing extra."""
        return self.lanes == 16

    @property
    def pair_instruction(self) -> str | None:
        """The one that multiplies pairs of bfloat16 values, if there is one."""
        features = self.features.split(",")
        if self.lanes == 16 and "+avx512bf16" in features:
            return "vdpbf16ps"
        return "bfdot" if "+bf16" in features else None


def current() -> Target:
    """The host, or what the variable TREADLE_TARGET restricts it to."""
    runnable = runnable_targets()
    name = os.environ.get("TREADLE_TARGET") or next(iter(runnable))
    if name not in runnable:
        raise RuntimeError(f"TREADLE_TARGET is {name!r}; this CPU runs {', '.join(runnable)}")
    return runnable[name]


@functools.cache
def runnable_targets() -> dict[str, Target]:
    """The instruction sets that this host has, widest first."""
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    host = Target(triple, llvm.get_host_cpu_name(), features.flatten(), lanes=4, registers=16)
    host = replace(host, l1_bytes=_cache(0, host.l1_bytes), l2_bytes=_cache(2, host.l2_bytes))
    if triple.startswith(("aarch64", "arm64")):
        # LLVM does not report this feature of the host.
        listed = ",".join(filter(None, [host.features, "+bf16" * _linux_lists("bf16")]))
        return {"neon": replace(host, features=listed, registers=32)}
    targets = {}
    if all(features.get(f"avx512{part}") for part in ("f", "bw", "dq", "vl")):
        targets["avx512"] = replace(host, lanes=16, registers=32)
    if features.get("avx2") and features.get("fma"):
        targets["avx2"] = replace(host, features=f"{host.features},-avx512f", lanes=8)
    return targets | {"baseline": host}


def _linux_lists(feature: str) -> bool:
    try:
        return feature in Path("/proc/cpuinfo").read_text().split()
    except OSError:
        return False


def _cache(index: int, default: int) -> int:
    try:
        size = Path(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size").read_text()
        return int(size.strip().removesuffix("K")) << 10
    except (OSError, ValueError):
        return default
