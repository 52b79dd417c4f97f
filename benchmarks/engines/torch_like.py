"""PyTorch and treadle, which run the same step and differ in what they compile."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from benchmarks.engines.run import Run, Weights, batches_of
from benchmarks.workload import LEARNING_RATE, WEIGHT_DECAY, Workload


def start_treadle(
    workload: Workload, weights: Weights | None, threads: int | None, compiled: bool
) -> Run:
    import treadle

    run = _start(treadle, workload, weights, threads)
    return run._replace(step=treadle.compile(run.step)) if compiled else run


def start_pytorch(
    workload: Workload, weights: Weights | None, threads: int | None, compiled: bool
) -> Run:
    import torch

    return _start(
        torch, workload, weights, threads, torch.compile if compiled else None, fused=True
    )


def _start(
    torch: ModuleType,
    workload: Workload,
    weights: Weights | None,
    threads: int | None,
    compile_forward: Callable[..., Any] | None = None,
    **optimizer_options: bool,
) -> Run:
    if threads is not None:
        torch.set_num_threads(threads)
    torch.manual_seed(0)
    model = workload.model(torch)
    if weights is not None:
        model.load_state_dict({name: torch.from_numpy(weights[name]) for name in weights})

    forward = partial(workload.loss, torch, model) if workload.trains else model
    if compile_forward is not None:
        forward = compile_forward(forward)
    optimizer = torch.optim.AdamW(
        model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, **optimizer_options
    )
    max_gradient_norm = workload.max_gradient_norm

    def train(*batch: Any) -> Any:
        optimizer.zero_grad()
        loss = forward(*batch)
        loss.backward()
        if max_gradient_norm is not None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_gradient_norm)
        optimizer.step()
        return loss

    def infer(x: Any) -> Any:
        with torch.no_grad():
            return forward(x)

    def current_weights() -> Weights:
        return {name: tensor.numpy() for name, tensor in model.state_dict().items()}

    batches = [
        tuple(map(torch.from_numpy, workload.arrange(torch, batch)))
        for batch in batches_of(workload)
    ]
    if workload.trains:
        return Run(train, batches, torch.Tensor.item, current_weights)
    return Run(infer, batches, torch.Tensor.numpy, current_weights)
