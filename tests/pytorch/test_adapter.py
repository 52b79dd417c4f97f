"""Real PyTorch programs under `treadle.compile` and `python -m treadle --pytorch`."""

import copy
import ctypes
import gc
import io
import subprocess
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, TensorDataset

import treadle
from treadle import pytorch
from treadle.compiler.cpu.pool import thread_pool


@pytest.fixture(autouse=True)
def soon_deferred():
    threshold = treadle.get_hot_threshold()
    treadle.set_hot_threshold(20)
    yield
    treadle.set_hot_threshold(threshold)


def check(program):
    """Runs it on PyTorch alone and through the adapter. Returns the adapter's report."""
    torch.manual_seed(0)
    expected = program()
    torch.manual_seed(0)
    adapted = pytorch.Adapted(program)
    torch.testing.assert_close(adapted((), {}), expected, rtol=1e-3, atol=1e-4)
    return adapted.report


def network(middle=None):
    return nn.Sequential(nn.Linear(4, 8), middle or nn.Tanh(), nn.Linear(8, 1))


def train(model, optimizer, steps=12, after_backward=lambda: None):
    losses = []
    for _ in range(steps):
        x = torch.randn(16, 4)
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), x[:, :1])
        loss.backward()
        after_backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, model.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.parametrize(
    ("kind", "options", "is_taken"),
    [
        (torch.optim.Adam, {"weight_decay": 0.1}, True),
        (torch.optim.AdamW, {"amsgrad": True, "maximize": True}, True),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}, True),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}, False),
        (torch.optim.RMSprop, {"momentum": 0.5, "centered": True}, True),
    ],
)
def test_optimizers_keep_their_own_state(kind, options, is_taken):
    def program():
        model = network(nn.Sequential(nn.Tanh(), nn.BatchNorm1d(8), nn.Dropout(0.2)))
        optimizer = kind(model.parameters(), 0.01, **options)
        return train(model, optimizer, 12, lambda: nn.utils.clip_grad_norm_(model.parameters(), 1))

    assert (check(program).left.total() == 0) == is_taken


def test_a_compiled_step_runs_natively_and_gives_ordinary_tensors():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())

    @treadle.compile
    def step(array):
        optimizer.zero_grad()
        loss = model(torch.from_numpy(array)).square().mean()
        loss.backward()
        optimizer.step()
        return {"loss": loss}

    array = np.ones((2, 4), np.float32)
    with treadle.Flushes() as flushes:
        results = [step(array)["loss"] for _ in range(60)]
    assert sum(tally.native for tally in flushes.tallies.values()) > 10
    assert results[-1] < results[0]
    assert type(results[-1]) is type(model[0].weight.grad) is torch.Tensor
    assert type(model[0].weight) is nn.Parameter
    assert "took 300 PyTorch calls, and left 0" in str(step.explain(array))
    with pytest.raises(RuntimeError, match="real PyTorch"):
        treadle.compile(step.__wrapped__, fullgraph=True)(array)


def test_arrays_stay_arrays_for_a_function_of_pytorch():
    helpers = types.ModuleType("helpers")
    helpers.model = network()
    for body in "torch.from_numpy(x).sum()", "helpers.model.forward, type(x)":
        function = eval(f"lambda x: ({body})", {"torch": torch, "helpers": helpers})
        array = np.ones(4, np.float32)
        assert treadle.compile(function)(array) == function(array)


def test_pytorchs_compilers_see_through_the_wrappers():
    model, x = network(), torch.randn(3, 4)
    expected = pytorch.Adapted(model)((x,), {})
    for other in torch.compile(model, backend="eager", fullgraph=True), torch.jit.script(model):
        torch.testing.assert_close(other(x), expected)
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), expected)


def test_layers_that_were_changed_are_called(monkeypatch):
    def program():
        model = network()
        model[0].register_forward_hook(lambda layer, given, output: output * 2)
        model[1].forward = torch.sin
        prune.l1_unstructured(model[2], "weight", 0.5)
        first = train(model, torch.optim.SGD(model.parameters(), 0.1))
        with monkeypatch.context() as patch:
            patch.setattr(nn.Tanh, "forward", lambda self, x: x.cos())
            patch.setattr(F, "linear", lambda x, weight, bias: x @ weight.t() - bias)
            return first, network()(torch.ones(4))

    check(program)


def test_a_compiled_module_trains_in_an_ordinary_loop():
    def program(prepare):
        torch.manual_seed(0)
        model = prepare(network())
        return train(model, torch.optim.SGD(model.parameters(), 0.1))

    torch.testing.assert_close(program(treadle.compile), program(lambda model: model))


def test_a_model_with_an_unknown_operation_is_left_to_pytorch():
    def program():
        model = network(nn.Softshrink(0.1))
        return train(model, torch.optim.SGD(model.parameters(), 0.1))

    left = check(program).left
    assert left["softshrink()", "treadle does not run it"] == 3
    assert left["linear()", "a model whose gradients pass through softshrink()"] >= 9


@pytest.mark.parametrize(("width", "reads"), [(8, 0), (8, 2), (512, 2)])
def test_a_small_model_that_is_read_in_mid_step_is_left_to_pytorch(width, reads):
    def program():
        model = nn.Sequential(nn.Linear(64, width), nn.Tanh(), nn.Linear(width, 1))
        optimizer, seen = torch.optim.SGD(model.parameters(), 0.01), []
        for _ in range(24):
            loss = model(torch.randn(128, 64)).square().mean()
            for _ in range(reads):
                seen.append((loss := loss * 0.5).item())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return seen, model.state_dict()

    assert bool(check(program).left) == ((width, reads) == (8, 2))


def test_sizes_that_vary():
    def program():
        table, layer, head = nn.Embedding(9, 4), nn.GRU(4, 4, batch_first=True), network()
        model = nn.ModuleList([table, layer, head])
        optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
        for step in range(60):
            tokens = torch.randint(9, (3 + step % 7, 3 + step % 4))
            loss = head(F.dropout(layer(table(tokens))[0].mean(1))).square().sum() / len(tokens)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses, model.state_dict()

    assert not check(program).left


def test_a_freed_graph_raises_even_where_no_gradient_arrives():
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: None)

    def program():
        y = network()(torch.ones(4))
        stopped = Stop.apply(y)
        y.backward()
        stopped.backward()

    for run in program, treadle.compile(program):
        with pytest.raises(RuntimeError, match="second time"):
            run()


def test_hooks_see_every_gradient():
    def program():
        model, seen = network(), []
        model[0].weight.register_hook(lambda grad: grad * 2)
        model[0].bias.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.clone()))
        first = train(model, torch.optim.SGD(model.parameters(), 0.1))
        model[2].register_full_backward_hook(lambda _, given, __: seen.append(given[0].clone()))
        return copy.deepcopy(first), train(model, torch.optim.SGD(model.parameters(), 0.1)), seen

    check(program)


def test_a_checkpoint_in_mid_run_holds_only_pytorchs_types():
    def program():
        model, file = network(), io.BytesIO()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        train(model, optimizer)
        torch.save([model.state_dict(), optimizer.state_dict(), model(torch.ones(4))], file)
        train(model, optimizer)
        weights, state, output = torch.load(io.BytesIO(file.getvalue()))
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        return train(model, optimizer), output

    check(program)


def test_loader_workers():
    def program():
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        data = TensorDataset(model(torch.randn(64, 4)).detach().repeat(1, 4))
        for (x,) in DataLoader(data, 8, shuffle=True, num_workers=1):
            model(x).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    check(program)


def through_dlpack(weight):
    array = np.from_dlpack(weight.detach())
    return lambda: array.__imul__(0.5)


def through_its_address(weight):
    address = weight.data_ptr()
    return lambda: ctypes.memset(address, 0, 8)


def in_another_thread(weight):
    def change():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(weight.data.mul_, 0.5).result()

    return change


@pytest.mark.parametrize("way", [through_dlpack, through_its_address, in_another_thread])
@pytest.mark.parametrize("is_operand", [False, True])
def test_memory_may_change_unseen_at_any_moment(way, is_operand):
    def run(adapt):
        torch.manual_seed(0)
        model, x, seen = network(), torch.randn(2, 4), []
        changed = x if is_operand else model[2].weight
        change = way(changed)

        def steps():
            for step in range(12):
                changed.data.add_(0.1)
                first = model(x)
                change()
                loss = (first + model(x)).sum()
                if step % 2:
                    change()
                loss.backward()
                seen.append((first.detach(), model[0].weight.grad.clone()))

        adapt(steps)()
        return seen

    torch.testing.assert_close(run(treadle.compile), run(lambda steps: steps))


@pytest.mark.parametrize("edit", ["x.add_(1)", "optimizer.step()"])
def test_an_edit_before_the_backward_pass_raises(edit):
    def program():
        model, x = network(), torch.randn(2, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(12):
            loss = model(x).sum()
            if step == 11:
                eval(edit, {"x": x, "optimizer": optimizer})
            loss.backward()

    with pytest.raises(RuntimeError, match="inplace"):
        pytorch.Adapted(program)((), {})


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("edit", ["None", "x.add_(1)", "x.data.add_(1)", "old[2].weight.mul_(2)"])
def test_an_old_graph_notices_edits(edit, reads):
    def program():
        old, model, x, found = network(), network(), torch.randn(2, 4), []
        for _ in range(4):
            loss = old(x).sum()
            for _ in range(12):
                (other := model(torch.ones(2, 4)).sum()).backward()
                if reads:
                    other.item()
            with torch.no_grad():
                eval(edit, {"x": x, "old": old})
            try:
                loss.backward()
                found.append(old[0].weight.grad.tolist())
            except RuntimeError as error:
                found.append("inplace" in str(error))
        return found

    check(program)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "expression",
    [
        "Tagged(y).as_subclass(torch.Tensor) * isinstance(Tagged(y), Tagged)",
        "torch.Tensor(y)",
        "(y.t() * 2).relu().t().view(-1)",
        "F.dropout(F.dropout(y.t().clone()))",
        "F.dropout(x.t() * y.t()).t().view(-1)",
        "(x.t() * layer.bias[:, None]).t().view(-1)",
        "F.dropout(torch.einsum('ab,ac->cba', y, x))",
        "nn.Sequential(nn.Conv2d(1, 2, 2), nn.ReLU(), nn.BatchNorm2d(2), nn.MaxPool2d(2, 1))"
        ".to(memory_format=torch.channels_last)(y.view(1, 1, 3, 4)).permute(0, 2, 3, 1).view(-1)",
        "nn.Conv2d(2, 3, 1)(x.view(1, 2, 3, 2).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).view(-1)",
        "y.t().clone(memory_format=torch.contiguous_format).view(-1)",
        "(z := y.t().exp() + 1, z.t().view(-1).mul_(2))[0]",
        "F.scaled_dot_product_attention(*[y.view(1, 3, 2, 2).transpose(1, 2)] * 3)"
        ".transpose(1, 2).view(-1)",
        "torch.from_dlpack(torch.to_dlpack(y.detach()))",
        "torch.tensor([y.sum().detach(), y.mean().detach()])",
        "x - y / x + 2**y",
        "x[: y.argmax() % 2 + 1]",
        "F.dropout(y.t())",
        "y @ layer.weight.t() + layer.bias[0]",
        "torch.utils.checkpoint.checkpoint(nn.Dropout(), y, use_reentrant=True)",
        "torch.distributions.Normal(y, layer.bias.exp()).rsample()",
        "nn.utils.parametrizations.weight_norm(nn.Linear(4, 2))(y)",
        "nn.TransformerEncoderLayer(4, 2, 8)(y[None])",
        "torch.randn_like(y.t()) * y.t() + F.gumbel_softmax(y).t()",
        "F.dropout2d(y.view(2, 3, 2, 1))",
    ],
)
def test_a_pending_tensor_serves_as_any_other(expression):
    def program():
        layer, x = nn.Linear(4, 4), torch.randn(3, 4)
        for _ in range(5):
            result = eval(expression, {**globals(), "layer": layer, "x": x, "y": layer(x).tanh()})
            if result.requires_grad:
                result.square().sum().backward()
        return result.detach(), layer.weight.grad

    assert check(program).recorded


@pytest.mark.parametrize(
    "expression",
    [
        "nn.LSTM(4, 3, 2, dropout=0.5, bidirectional=True)",
        "nn.GRU(4, 3, bias=False, batch_first=True)",
        "nn.RNN(4, 3, 2, nonlinearity='relu')",
        "nn.LSTMCell(4, 3)",
        "nn.GRUCell(4, 3, bias=False)",
        "nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)",
    ],
)
def test_layers_that_are_taken_whole(expression):
    def program():
        first, layer = nn.Linear(2, 4), eval(expression)
        for length in [5, 5, 5, 5, 5, 5, 3]:
            x = first(torch.randn(length, 6, 2))
            results = tree_leaves(layer(x[0] if "Cell" in expression else x))
            sum(each.sin().sum() for each in results).backward()
        return results, [each.grad for each in (*first.parameters(), *layer.parameters())]

    assert not check(program).left


@pytest.mark.parametrize("inputs", ["leaves", "views", "the base of views"])
def test_derivatives_by_the_inputs(inputs):
    def program():
        model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(12):
            both = torch.rand(5, 2, requires_grad=True)
            x, t = (each.detach().requires_grad_() for each in both.split(1, 1))
            if inputs != "leaves":
                x, t = both[:, :1], both[:, 1:]
            by = both if inputs == "the base of views" else x
            u = model(torch.cat([x, t], 1)) * x
            (slope,) = torch.autograd.grad(u, by, torch.ones_like(u), create_graph=True)
            optimizer.zero_grad()
            slope.square().mean().backward()
            optimizer.step()
        return model.state_dict(), both.grad, t.grad if inputs == "leaves" else None

    left = check(program).left["grad()", "an autograd graph that is PyTorch's"]
    assert (left <= 1) == (inputs != "the base of views")


def test_steps_with_closures_hooks_and_subclasses():
    class Counting(torch.optim.Adam):
        def step(self, closure=None):
            return super().step(closure)

    def program():
        results = []
        for kind, is_hooked in (torch.optim.Adam, False), (torch.optim.Adam, True), (Counting, 0):
            model, x = network(), torch.randn(8, 4)
            optimizer = kind([{"params": each} for each in model.parameters()], 0.01)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            if is_hooked:
                optimizer.register_step_post_hook(lambda *_: results.append(0))

            def closure(model=model, x=x):
                model.zero_grad()
                (loss := model(x).square().mean()).backward()
                return loss

            for _ in range(8):
                results.append(optimizer.step(closure).item())
                scheduler.step()
        return results

    check(program)


def test_dropped_models_are_freed():
    def program():
        model = network()
        train(model, torch.optim.Adam(model.parameters()))
        return weakref.ref(model[0].weight), weakref.ref(model[0].weight.untyped_storage())

    references = pytorch.Adapted(program)((), {})
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_failed_validation_raises():
    def program():
        scale = nn.Parameter(torch.ones(2))
        for sign in [1.0] * 12 + [-1.0]:
            torch.distributions.Normal(0, scale * torch.tensor(sign), True).entropy().sum().item()

    with pytest.raises(ValueError, match="distribution"):
        pytorch.Adapted(program)((), {})


def test_pytorchs_other_modes_keep_their_meaning():
    def program():
        model, x = network(), torch.randn(3, 4)
        with torch.autocast("cpu"):
            low = model(x)
        with torch.inference_mode():
            inferred = model(x).erfc()
        jacobian = torch.func.jacrev(model)(x)
        sparse = torch.eye(3).to_sparse() @ model(x)
        torch.jit.trace(model[2], torch.ones(8))(model[0](x)).sum().backward()
        return low, inferred, jacobian, sparse, [each.grad for each in model.parameters()]

    check(program)


def test_batched_gradients_and_other_compilers():
    def program():
        first, model, x = network(), network(), torch.randn(4, requires_grad=True)
        y = first(x) * x
        rows = torch.vmap(lambda v: torch.autograd.grad(y, x, v, retain_graph=True))(torch.eye(4))
        batched = torch.autograd.grad(y, x, torch.eye(4), is_grads_batched=True)
        torch.compile(model, backend="eager")(first(x) * x).sum().backward()
        return rows, batched, [each.grad for each in (*first.parameters(), *model.parameters())]

    check(program)
    check(program)  # PyTorch's own run now goes through the wrappers too.


def test_a_pending_tensor_can_be_assigned_to_data():
    def program():
        model, kept = network(), torch.zeros(1)
        train(model, torch.optim.SGD(model.parameters(), 0.1))
        output = model(torch.ones(4)).detach()
        output.item()
        with torch.no_grad():
            kept.data = output
            model[2].weight.data = model[2].weight.data.t()
        return kept, F.linear(torch.ones(1), model[2].weight)

    check(program)


def test_a_model_that_begins_outside_any_module_is_taken_after_one_miss():
    def program():
        model, scale = network(), nn.Parameter(torch.zeros(4))
        optimizer = torch.optim.SGD([scale, *model.parameters()], 0.1)
        return train(
            type(
                "Scaled",
                (),
                {"__call__": lambda _, x: model(x * scale.exp()), "state_dict": model.state_dict},
            )(),
            optimizer,
            30,
        )

    assert check(program).left.total() < 8


def test_batches_of_a_tensor_dataset_are_pytorchs():
    def program():
        data = TensorDataset(torch.randn(20, 2, 3), torch.arange(20))
        part, _ = torch.utils.data.random_split(data, [15, 5])
        return [*DataLoader(part, 4, shuffle=True), *DataLoader(data, batch_sampler=[[-1, 0]])]

    check(program)


def test_a_seed_repeats_a_run_exactly():
    @treadle.compile
    def program():
        torch.manual_seed(1)
        model = network(nn.Dropout())
        return train(model, torch.optim.Adam(model.parameters()), steps=30)[0]

    assert program() == program()
    assert program.explain().recorded


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere treadle keeps to its own threads")
@pytest.mark.parametrize(("ours", "theirs"), [(2, 2), (2, 3), (3, 1)])
def test_compiled_code_runs_on_pytorchs_threads(ours, theirs, monkeypatch):
    def program():
        model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(12):
            optimizer.zero_grad()
            model(torch.randn(256, 256)).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    woken = []
    monkeypatch.setattr(thread_pool(), "wake", woken.append)
    before = treadle.get_num_threads(), torch.get_num_threads()
    treadle.set_num_threads(ours), torch.set_num_threads(theirs)
    try:
        with treadle.Flushes() as flushes:
            check(program)
        assert any(tally.native for tally in flushes.tallies.values())
        assert not woken
    finally:
        treadle.set_num_threads(before[0]), torch.set_num_threads(before[1])


def test_an_untested_release_runs_without_the_adapter(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "9.1.0")
    report = check(lambda: network()(torch.ones(4)))
    assert report.recorded == 0
    assert "not tested with PyTorch 9.1.0" in str(report)


def run_script(tmp_path, text, *options):
    (tmp_path / "script.py").write_text(text)
    command = [sys.executable, "-m", "treadle", *options, str(tmp_path / "script.py"), "--explain"]
    return subprocess.run(command, capture_output=True, text=True)


SCRIPT = """
import sys, torch
print(torch.nn.Linear(2, 2)(torch.ones(2)).sum().item() < 9, sys.argv[1:])
"""


def test_the_option_runs_a_script_on_pytorch(tmp_path):
    done = run_script(tmp_path, SCRIPT + "import torch._dynamo", "--pytorch", "--explain")
    assert (done.returncode, done.stdout) == (0, "True ['--explain']\n")
    assert "treadle took 2 PyTorch calls" in done.stderr


@pytest.mark.parametrize(
    ("line", "is_suggested"),
    [("import torch.fx", True), ("torch.ones(1).ccol_indices()", True), ("sys.missing", False)],
)
def test_the_option_is_suggested_for_what_treadle_lacks(tmp_path, line, is_suggested):
    done = run_script(tmp_path, SCRIPT + line, "--explain")
    assert done.returncode == 1
    assert "stretches ended" in done.stderr
    assert ("python -m treadle --pytorch" in done.stderr) == is_suggested


def test_treadle_alone_never_imports_pytorch():
    code = (
        "import sys, treadle; treadle.compile(abs)(treadle.ones(1)); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
