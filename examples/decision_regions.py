"""Draws the decision regions of a small network and of nearest neighbours, on three spirals."""

import argparse
import math

import numpy as np
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure

import treadle
from treadle import nn, optim
from treadle.neighbors import KNeighborsClassifier
from treadle.nn import functional as F

COLOURS = to_rgba_array(["#0072b2", "#e69f00", "#009e73"])[:, :3]  # Safe for the colour-blind.
MARKERS = "os^"
REACH, PIXELS = 1.25, 400

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("picture", nargs="?", default="decision_regions.png", help="the file to write")
picture = parser.parse_args().picture


def spirals(count):
    labels = treadle.arange(count) % 3
    radius = 0.1 + treadle.rand(count)
    angle = 2 * math.pi * labels / 3 + 4.5 * radius + 0.3 * treadle.randn(count)
    return treadle.stack([radius * angle.cos(), radius * angle.sin()], dim=1), labels


treadle.manual_seed(0)
points, labels = spirals(360)
held_out_points, held_out_labels = spirals(3000)

model = nn.Sequential(nn.Linear(2, 48), nn.Tanh(), nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 3))
optimizer = optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.1)


@treadle.compile
def step():
    optimizer.zero_grad()
    F.cross_entropy(model(points), labels, label_smoothing=0.02).backward()
    optimizer.step()


for _ in range(500):
    step()

classifiers = {
    "Network, 2 hidden layers": lambda x: model(x).softmax(dim=1).detach(),
    "9 nearest neighbours": KNeighborsClassifier(9).fit(points, labels).predict_proba,
}


def draw(axes, probabilities_of):
    """Each region has its class's colour, which fades where the classifier is unsure."""
    ticks = treadle.linspace(-REACH, REACH, PIXELS)
    grid = treadle.stack(treadle.meshgrid(ticks, ticks, indexing="xy"), dim=2)
    probabilities = probabilities_of(grid.view(-1, 2)).view(PIXELS, PIXELS, 3).numpy()
    runner_up, best = np.sort(probabilities)[..., -2:].transpose(2, 0, 1)
    strength = 0.08 + 0.3 * (best - runner_up)
    winners = probabilities.argmax(axis=2)
    image = 1 - strength[..., None] * (1 - COLOURS[winners])
    axes.imshow(image, origin="lower", extent=(-REACH, REACH, -REACH, REACH))
    for label, (colour, marker) in enumerate(zip(COLOURS, MARKERS)):
        axes.contour(ticks, ticks, winners == label, [0.5], colors="#555555", linewidths=0.5)
        style = {"color": colour, "marker": marker, "edgecolor": "white", "linewidth": 0.5}
        axes.scatter(*points[labels == label].T, s=24, label=f"class {label}", zorder=3, **style)
    axes.set(xticks=[-1, 0, 1], yticks=[-1, 0, 1], xlabel="x₁")


figure = Figure(figsize=(10, 6), dpi=130, layout="constrained")
panels = figure.subplots(1, 2, sharey=True)
for axes, (name, probabilities_of) in zip(panels, classifiers.items()):
    predicted = probabilities_of(held_out_points).argmax(dim=1)
    accuracy = (predicted == held_out_labels).float().mean().item()
    draw(axes, probabilities_of)
    axes.set_title(f"{name}: {accuracy:.1%} right on new points", fontsize=11)
    print(f"{name}: held-out accuracy {accuracy:.1%}")
panels[0].set_ylabel("x₂", rotation=0)
legend = {"loc": "outside lower center", "ncols": 3, "frameon": False, "markerscale": 1.5}
figure.legend(*panels[0].get_legend_handles_labels(), **legend)
figure.savefig(picture)
print(f"Wrote {picture}")
