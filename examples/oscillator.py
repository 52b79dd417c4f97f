"""A physics-informed network for a damped oscillator, u'' + 2u' + 37u = 0, by forward mode.

With one input, `jvp` gives the derivative at every point in one pass. The weights' gradient then
comes from an ordinary `backward` through both derivatives.
"""

import treadle
from treadle import nn, optim
from treadle.func import jvp

DAMPING, FREQUENCY, POINTS, STEPS = 1.0, 6.0, 128, 3000

treadle.manual_seed(0)
network = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = optim.Adam(network.parameters(), lr=1e-2)
schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)


def position(t):
    """By its form, it starts at 1 with the velocity -DAMPING."""
    return 1 - DAMPING * t + t * t * 10 * network(t)


def with_derivative(function):
    return lambda t: jvp(function, (t,), (treadle.ones_like(t),))


@treadle.compile
def step():
    optimizer.zero_grad()
    t = treadle.rand(POINTS, 1)
    (u, velocity), (_, acceleration) = with_derivative(with_derivative(position))(t)
    residual = acceleration + 2 * DAMPING * velocity + (DAMPING**2 + FREQUENCY**2) * u
    loss = residual.square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


for count in range(1, STEPS + 1):
    loss = step()
    schedule.step()
    if count % 1000 == 0:
        print(f"step {count}  residual {loss.item():.2e}")

t = treadle.linspace(0, 1, 1000)[:, None]
exact = (-DAMPING * t).exp() * (FREQUENCY * t).cos()
print(f"largest error against the exact solution {(position(t) - exact).abs().max():.5f}")
