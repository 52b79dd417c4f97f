"""Seeded programs that mix tensor code with Python state, reads, aliases, errors and threads."""

import collections
import random
import textwrap
import threading
import types

import numpy as np

import treadle
from tests.capture.replay import snapshot
from treadle import autograd, nn, optim

STEPS = 12

# Every tensor is 3 x 4. {a} is assigned, {b} and {c} are read, and {m} is memory that lasts.
ARITHMETIC = """
{a} = {b} + {c}
{a} = ({b} * {c}).tanh()
{a} = {b} * state.scale
{a} = {b} - 0.5 * {m}
{a} = layer({b}).sin()
{a} = layer({b}).relu() * weight
{a} = {b}.softmax(-1) + {c}.mean(0)
{a} = F.dropout({b}, state.rate)
{a} = {b} + treadle.randn(3, 4, dtype=treadle.float64)
{a} = {b}[rows]
{a} = {b}.t().contiguous().t()
{a} = {b}.view(4, 3).view(3, 4) if {b}.is_contiguous() else {b}.clone()
{a} = treadle.cat([{b}[:1], {c}[1:]])
{a} = treadle.stack({b}.unbind()[::-1])
{a} = {b}.detach()
{a} = {m}
{a} = weight.t().t()
{a} = Reverse.apply({b}, {c})
{a} = norm({b})
{a} = {b}[[0, 2, 1]] * len(log[:2])
{a} = {b} * treadle.tensor([1.0, 2.0, state.scale, 0.0])
"""
WRITES = """
{m}.mul_(0.5).add_({b}.detach())
{m}[state.row] = {b}[0].detach()
{m}[:, 1] = 0.25
{m}[1:] = {m}[:-1].clone()
{m}[rows[:1]] = {b}[:1].detach()
{m}[{b} > 0] = 0.5
{a} = {b} * 1; {a}[0] = {c}[1] * 2
{a} = {b} * 1; {a}.t()[1].mul_(weight[:, 0])
{a} = treadle.zeros(3, 4, dtype=treadle.float64); view = {a}[1]; {a} += {b}; {a} = {a} * view
with treadle.no_grad(): weight.mul_(0.99)
with treadle.no_grad(): {a} = layer({b})
weight.data.add_(0.01)
weight.data = weight.data * 0.99
{b}.detach().mul_(0.9)
row.add_({b}[0].detach())
{a} = {b} + row
"""
GRADIENTS = """
({b} * weight).sum().backward()
({b} * weight).square().mean().backward(retain_graph=True)
optimizer.step()
optimizer.zero_grad()
optimizer.zero_grad(); (layer({b}) - {c}.detach()).square().mean().backward(); optimizer.step()
loss = (layer({b}) * weight).mean(); log.append(loss.item()); loss.backward()
{a} = autograd.grad(({b} * weight).sin().sum(), weight, create_graph=True)[0]
{a} = {b}.detach().requires_grad_(); {a} = autograd.grad(layer({a}).tanh().sum(), {a})[0]
{a} = {b} * weight; {a}.register_hook(lambda grad: grad * state.scale)
{a} = {b} * weight; {a}.register_hook(lambda grad: log.append(grad.sum().item()))
{a} = {b} * weight; {a}.retain_grad(); {a}.cos().sum().backward(); log.append({a}.grad)
nn.utils.clip_grad_norm_(layer.parameters(), 0.5)
{a} = {b} if weight.grad is None else {b} + weight.grad
layer.bias.requires_grad_(not layer.bias.requires_grad)
"""
PYTHON = """
log.append({b}.sum().item())
log.append({b}.detach().clone())
log.append(({b}.requires_grad, {b}.is_leaf, {b}.grad_fn is None, {b}.stride()))
if {b}.sum() > 0: {a} = -{b}
{a} = {b} * float({b}[{b} > 0].sum().detach().tanh())
state.count += 1; {a} = {b} * (state.count % 2)
state.kept = {b}.detach()
state.kept = {b}
{a} = state.kept + {b}
{a} = {b} * getattr(state, "extra", 1.0) * Settings.gain
{a} = {b} * table["gain"] * queue[0]
queue.rotate()
array[0] += 0.125
{a} = {b} + float(array.sum())
state.view = {m}.numpy()
state.view[1] *= 0.5
log.append(state.view.copy())
{a} = {b} * treadle.from_numpy(state.view); state.view[0, 0] += 0.25
{a} = elsewhere(lambda: {b} * 2)
elsewhere(lambda: {m}.add_(0.5))
{a} = {b}[rows + state.row]
{a} = {b} @ {c}
log.append({b}[(layer({c})[:, 0] > 9).long() + state.row + 1].tolist())
"""
KINDS = [kind.strip().splitlines() for kind in (ARITHMETIC, WRITES, GRADIENTS, PYTHON)]


def source_of(seed):
    """The text of a function `step(x)`. Some have only tensor code, and so can be skipped."""
    rng = random.Random(seed)
    weights = rng.choice([(4, 1, 2, 0), (4, 2, 3, 2), (2, 2, 1, 4)])
    lines = ["a, b, c = x, x * 0.5, layer(x)"]
    for kind in rng.choices(KINDS, weights, k=rng.randint(3, 10)):
        names = {name: rng.choice("abc") for name in "abc"}
        statement = rng.choice(kind).format(m=rng.choice(["memory", "shared"]), **names)
        lines += ["try:", f"    {statement}", "except (RuntimeError, IndexError) as error:"]
        lines.append("    log.append(type(error))")
    lines.append(f"return {rng.choice(['a', 'b, c', 'a.detach(), [c]', 'None'])}")
    return "def step(x):\n" + textwrap.indent("\n".join(lines), "    ")


class Reverse(autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(y)
        return x * y

    @staticmethod
    def backward(ctx, grad):
        return -grad * ctx.saved_tensors[0], None


def elsewhere(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def run(seed, prepare):
    """All that can be seen of the program, with its step passed through `prepare`."""
    treadle.manual_seed(seed)
    rng, double = random.Random(seed), treadle.float64
    array, layer = np.linspace(-1, 1, 12).reshape(3, 4), nn.Linear(4, 4).double()
    weight, memory = (
        nn.Parameter(treadle.randn(3, 4, dtype=double)),
        treadle.ones(3, 4, dtype=double),
    )
    state = types.SimpleNamespace(scale=0.5, rate=0.25, row=0, count=0, kept=memory * 1, view=array)
    optimizer = rng.choice([optim.SGD, optim.Adam])(
        [weight, *layer.parameters()], 0.1, weight_decay=0.1
    )
    names = {
        **globals(),
        "F": nn.functional,
        **{"array": array, "layer": layer, "weight": weight, "memory": memory, "row": memory[2]},
        **{"state": state, "optimizer": optimizer, "log": [], "table": {"gain": 1.0}},
        **{"shared": treadle.from_numpy(array), "rows": treadle.tensor([2, 0, 1])},
        **{"queue": collections.deque([1.0, 0.5]), "Settings": type("Settings", (), {"gain": 1.0})},
        "norm": nn.BatchNorm1d(4).double(),
    }
    exec(source_of(seed), names)
    step = prepare(names["step"])
    changes = [
        lambda: setattr(state, "scale", rng.random()),
        lambda: setattr(state, "rate", rng.choice([0.0, 0.5])),
        lambda: setattr(state, "row", rng.randrange(3)),
        lambda: setattr(state, "extra", 2.0),
        lambda: setattr(names["Settings"], "gain", rng.random()),
        lambda: names["table"].update(gain=rng.random()),
        lambda: optimizer.param_groups[0].update(lr=rng.random() / 10),
        lambda: names["norm"].train(rng.random() < 0.5),
        lambda: array.fill(rng.random()),
        lambda: names["rows"].copy_(treadle.randint(3, (3,))),
        optimizer.zero_grad,
    ]
    seen, looks_every_step = [], rng.random() < 0.5
    for _ in range(STEPS):
        if rng.random() < 0.4:
            rng.choice(changes)()
        x = treadle.randn(3, 4, dtype=double)
        result = step(x)
        seen.append(snapshot(result) if looks_every_step else result)
    parameters = [weight, *layer.parameters()]
    ends = parameters, [x.grad for x in parameters], memory, array, names["norm"].state_dict()
    return snapshot((seen, names["log"], ends, state.kept, state.count, treadle.get_rng_state()))
