"""A physics-informed network that solves the heat equation, u_t = 0.1 u_xx, without any data.

The loss holds second derivatives, so its gradient needs third ones. Adam gets close, and L-BFGS
with a compiled closure finishes the job.
"""

import math

import treadle
from treadle import autograd, nn, optim

DIFFUSIVITY, POINTS = 0.1, 256

treadle.manual_seed(0)
network = nn.Sequential(nn.Linear(2, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 1))


def temperature(x, t):
    """By its form, it starts as a sine and stays zero at both ends of the rod."""
    return (math.pi * x).sin() + t * x * (1 - x) * network(treadle.cat([x, t], dim=1))


def derivative(y, x):
    return autograd.grad(y.sum(), x, create_graph=True)[0]


def residual_and_gradients(points):
    network.zero_grad()
    x, t = (column.detach().requires_grad_() for column in points.split(1, dim=1))
    u = temperature(x, t)
    loss = (derivative(u, t) - DIFFUSIVITY * derivative(derivative(u, x), x)).square().mean()
    loss.backward()
    return loss.detach()


adam = optim.Adam(network.parameters(), lr=1e-2)


@treadle.compile
def step():
    loss = residual_and_gradients(treadle.rand(POINTS, 2))  # New points on every call.
    adam.step()
    return loss


for count in range(1, 301):
    loss = step()
    if count % 100 == 0:
        print(f"Adam step {count}  residual {loss.item():.2e}")

fixed_points = treadle.rand(POINTS, 2)
closure = treadle.compile(lambda: residual_and_gradients(fixed_points))
optim.LBFGS(network.parameters(), max_iter=200, line_search_fn="strong_wolfe").step(closure)
print(f"after L-BFGS   residual {closure().item():.2e}")

x, t = treadle.rand(2, 1000, 1)
exact = (math.pi * x).sin() * (-DIFFUSIVITY * math.pi**2 * t).exp()
print(f"largest error against the exact solution {(temperature(x, t) - exact).abs().max():.5f}")
