"""A network of on/off neurons, with a gradient rule and an optimizer that treadle does not have.

Both are ordinary tensor code, so they compile and fuse just as the built-in ones do.
"""

import treadle
from treadle import autograd, nn, optim
from treadle.nn import functional as F

STEPS = 500


class Spike(autograd.Function):
    """A step function. Its true slope is zero, so the backward pass uses a smooth bump."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).float()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad / (1 + 5 * x.abs()).square()


class Lion(optim.Optimizer):
    """Moves every weight by the same amount, against the sign of its smoothed gradient."""

    def __init__(self, params, lr, betas=(0.9, 0.99)):
        super().__init__(params, {"lr": lr, "betas": betas})

    @treadle.no_grad()
    def step(self):
        for group in self.param_groups:
            fast, slow = group["betas"]
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state["mean"] = treadle.zeros_like(parameter)
                parameter.sub_(group["lr"] * parameter.grad.lerp(state["mean"], fast).sign())
                state["mean"].lerp_(parameter.grad, 1 - slow)


def ring(count):
    """Points in a square, and whether each lies in a ring around its centre."""
    points = 2 * treadle.rand(count, 2) - 1
    return points, (points.norm(dim=1, keepdim=True) - 0.65).abs() < 0.25


treadle.manual_seed(0)
inner, outer = nn.Linear(2, 128), nn.Linear(128, 1)
optimizer = Lion([*inner.parameters(), *outer.parameters()], lr=0.02)
scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)


def predict(points):
    return outer(Spike.apply(inner(points)))


@treadle.compile
def step(points, inside):
    optimizer.zero_grad()
    loss = F.binary_cross_entropy_with_logits(predict(points), inside.float())
    loss.backward()
    optimizer.step()
    return loss.detach()


for count in range(1, STEPS + 1):
    loss = step(*ring(256))
    scheduler.step()
    if count % 100 == 0:
        print(f"step {count}  loss {loss.item():.3f}")

points, inside = ring(10_000)
print(f"held-out accuracy {((predict(points) > 0) == inside).float().mean().item():.1%}")
