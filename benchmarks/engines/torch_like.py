"""PyTorch and treadle, which run the same step and differ in what they compile."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from benchmarks.engines.run import Run, Weights, batches_of
from benchmarks.workload import LEARNING_RATE, WEIGHT_DECAY, Workload


def start_treadle(
    workload: Workload, weights: Weights | None, threads: int | None, device: str, compiled: bool
) -> Run:
    import treadle

    run, *_ = _start(treadle, workload, weights, threads, device)
    return run._replace(step=treadle.compile(run.step)) if compiled else run


def start_pytorch(
    workload: Workload,
    weights: Weights | None,
    threads: int | None,
    device: str,
    compiled: bool,
    captured: bool,
) -> Run:
    import torch

    if device == "cuda":
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    compile_forward = torch.compile if compiled else None
    run, model, optimizer = _start(
        torch, workload, weights, threads, device, compile_forward, fused=True, capturable=captured
    )
    if captured:
        from benchmarks.engines import cuda_graphs

        return run._replace(step=cuda_graphs.captured(run, model, optimizer))
    return run


def _start(
    torch: ModuleType,
    workload: Workload,
    weights: Weights | None,
    threads: int | None,
    device: str,
    compile_forward: Callable[..., Any] | None = None,
    **optimizer_options: bool,
) -> tuple[Run, Any, Any]:
    """The run, and the model and optimizer behind it."""
    if threads is not None:
        torch.set_num_threads(threads)
    torch.manual_seed(0)
    model = workload.model(torch).to(device)
    if weights is not None:
        model.load_state_dict({name: torch.from_numpy(weights[name]) for name in weights})

    forward = partial(workload.loss, torch, model) if workload.trains else model
    if workload.is_mixed:
        forward = torch.autocast(device, torch.bfloat16)(forward)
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
        return {name: tensor.cpu().numpy() for name, tensor in model.state_dict().items()}

    batches = [
        tuple(torch.from_numpy(array).to(device) for array in workload.arrange(torch, batch))
        for batch in batches_of(workload)
    ]
    if workload.trains:
        return Run(train, batches, torch.Tensor.item, current_weights), model, optimizer
    read = torch.Tensor.numpy if device == "cpu" else lambda output: output.cpu().numpy()
    return Run(infer, batches, read, current_weights), model, optimizer
