"""An exported model on one row, against ONNX Runtime. One C program calls and times both.

    python -m benchmarks.exported HEADERS [workload ...]

It needs Linux, `cc`, and the folder that has `onnxruntime_c_api.h`, from ONNX Runtime's release
archive or conda-forge's `onnxruntime-cpp`. The library is that of the `onnxruntime` wheel. It gets
its best case: fixed shapes, one thread, and tensors for the input and output that are made once.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import treadle
from benchmarks.catalogue import parse
from benchmarks.tables import Row, duration, table, times

TARGET = 3  # ONNX Runtime's time over ours.
WORKLOADS = ("tiny_inference", "tabular_inference", "mnist", "lenet")
ROUNDS, SECONDS_PER_ROUND = 15, 0.02

PROGRAM = r"""
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "model.h"
#include "onnxruntime_c_api.h"

static float input[] = {INPUT_VALUES};
static const int64_t input_shape[] = {INPUT_SHAPE}, output_shape[] = {OUTPUT_SHAPE};
static float ours[MODEL_OUT_ROW_SIZE], theirs[MODEL_OUT_ROW_SIZE];
static char scratch[MODEL_SCRATCH_BYTES];
static const OrtApi *ort;
static OrtSession *session;
static OrtValue *input_value, *output_value;

static void check(OrtStatus *status) {
    if (status) { fprintf(stderr, "%s\n", ort->GetErrorMessage(status)); exit(1); }
}
static void run_ours(void) { if (model_run(input, ours, 1, scratch)) exit(1); }
static void run_theirs(void) {
    const char *in = "input", *out = "output";
    check(ort->Run(session, 0, &in, (const OrtValue **)&input_value, 1, &out, 1, &output_value));
}
static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}
static double seconds_per_call(void (*run)(void)) {
    double start = now();
    long calls = 0;
    for (long batch = 1; now() - start < SECONDS_PER_ROUND; batch *= 2)
        for (long i = 0; i < batch; i++, calls++) run();
    return (now() - start) / calls;
}

int main(void) {
    OrtEnv *env; OrtSessionOptions *options; OrtMemoryInfo *memory;
    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    if (!ort) return 1;
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "benchmark", &env));
    check(ort->DisableTelemetryEvents(env));
    check(ort->CreateSessionOptions(&options));
    check(ort->SetIntraOpNumThreads(options, 1));
    check(ort->CreateSession(env, "model.onnx", options, &session));
    check(ort->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &memory));
    check(ort->CreateTensorWithDataAsOrtValue(memory, input, sizeof input, input_shape,
        sizeof input_shape / sizeof(int64_t), ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &input_value));
    check(ort->CreateTensorWithDataAsOrtValue(memory, theirs, sizeof theirs, output_shape,
        sizeof output_shape / sizeof(int64_t), ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &output_value));
    for (int round = 0; round < ROUNDS; round++)
        printf("%g %g %zu\n", seconds_per_call(run_ours), seconds_per_call(run_theirs),
            sizeof scratch);
    for (int i = 0; i < MODEL_OUT_ROW_SIZE; i++)
        if (!(fabsf(ours[i] - theirs[i]) < 1e-4f)) { fputs("outputs differ\n", stderr); exit(1); }
}
"""


def measure(name: str, headers: Path, folder: Path) -> Row:
    workload = parse(name)
    treadle.manual_seed(0)
    model, row = workload.model(treadle), workload.data(np.random.default_rng(0))[0][:1]
    treadle.deploy.export(model, row, folder / "model")
    treadle.onnx.export(model, row, folder / "model.onnx", dynamic_axes={})
    settings = {
        "ROUNDS": ROUNDS,
        "SECONDS_PER_ROUND": SECONDS_PER_ROUND,
        "INPUT_VALUES": ",".join(map(str, row.flat)),
        "INPUT_SHAPE": ",".join(map(str, row.shape)),
        "OUTPUT_SHAPE": ",".join(map(str, model(treadle.tensor(row)).shape)),
    }
    defines = "".join(f"#define {key} {value}\n" for key, value in settings.items())
    (folder / "main.c").write_text(defines + PROGRAM)
    library = next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"))
    (folder / "libonnxruntime.so.1").symlink_to(library)  # The name that it gives itself.
    sources = ["main.c", "model.o", str(library), f"-Wl,-rpath,{folder}"]
    subprocess.run(["cc", "-O2", f"-I{headers}", *sources, "-o", "main"], cwd=folder, check=True)
    lines = subprocess.check_output([folder / "main"], cwd=folder, text=True).splitlines()
    ours, theirs, scratch_bytes = np.median(np.loadtxt(lines), axis=0)
    weight_bytes = sum(x.numel() * x.element_size() for x in model.parameters())
    return {
        "Model": name,
        "treadle": duration(ours),
        "ONNX Runtime": duration(theirs),
        "Ratio": times(theirs / ours),
        "Target": f"{'missed ' if theirs < TARGET * ours else ''}{TARGET}x",
        "Weights": _kilobytes(weight_bytes),
        "Object file": _kilobytes((folder / "model.o").stat().st_size),
        "Scratch": _kilobytes(scratch_bytes),
    }


def _kilobytes(size: float) -> str:
    return f"{size / 1e3:,.0f} kB"


def main() -> None:
    parser = argparse.ArgumentParser(description="Times exported C against ONNX Runtime.")
    parser.add_argument("headers", type=Path, help="the folder that has onnxruntime_c_api.h")
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help="models of one float input")
    arguments = parser.parse_args()
    if not (arguments.headers / "onnxruntime_c_api.h").is_file():
        parser.error(f"{arguments.headers} has no onnxruntime_c_api.h")
    rows = []
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(name, arguments.headers.resolve(), Path(folder)))
    print(table(rows))


if __name__ == "__main__":
    main()
