"""Trains forty networks in one step, and draws where they disagree: away from the data."""

import argparse

from matplotlib.figure import Figure

import treadle
from treadle import nn, optim
from treadle.func import functional_call, stack_module_state, vmap

MEMBERS, POINTS, REACH, COLOUR = 40, 64, 4, "#0072b2"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("picture", nargs="?", default="ensemble.png", help="the file to write")
picture = parser.parse_args().picture

treadle.manual_seed(0)
x = (treadle.rand(POINTS, 1) * 1.5 + 1) * treadle.randn(POINTS, 1).sign()  # A gap in the middle.
y = (2 * x).sin() + 0.1 * treadle.randn(POINTS, 1)

members = [
    nn.Sequential(nn.Linear(1, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))
    for _ in range(MEMBERS)
]
parameters, _ = stack_module_state(members)
optimizer = optim.Adam(parameters.values(), lr=1e-2)
resamples = treadle.randint(POINTS, (MEMBERS, POINTS))  # Each member has its own draw of the data.


def predict(own, x):
    return functional_call(members[0], own, x)


def loss(own, rows):
    return (predict(own, x[rows]) - y[rows]).square().mean()


@treadle.compile
def step():
    optimizer.zero_grad()
    vmap(loss)(parameters, resamples).sum().backward()
    optimizer.step()


for _ in range(500):
    step()

with treadle.no_grad():
    ticks = treadle.linspace(-REACH, REACH, 401)
    curves = vmap(predict, in_dims=(0, None))(parameters, ticks[:, None]).squeeze(2)
spread, mean = treadle.std_mean(curves, dim=0)

figure = Figure(figsize=(8, 4.5), dpi=130, layout="constrained")
axes = figure.subplots()
band = {"color": COLOUR, "alpha": 0.2, "linewidth": 0, "label": "two standard deviations"}
axes.fill_between(ticks, mean - 2 * spread, mean + 2 * spread, **band)
axes.plot(ticks, mean, color=COLOUR, label=f"mean of {MEMBERS} networks")
axes.scatter(x, y, s=12, color="black", label="training data", zorder=3)
axes.set(xlabel="x", ylabel="y", xlim=(-REACH, REACH))
figure.legend(loc="outside lower center", ncols=3, frameon=False)
figure.savefig(picture)

is_near = (ticks - x).abs().amin(dim=0) < 0.05
print(f"spread near the data {spread[is_near].mean():.3f}, elsewhere {spread[~is_near].mean():.3f}")
print(f"Wrote {picture}")
