"""A physics-informed network for the heat equation, checked against the exact solution."""

import os

import numpy as np
import torch
import torch.nn as nn

STEPS = max(1, round(2500 * float(os.environ.get("BENCHMARK_SCALE", 1))))
ALPHA = 0.2

torch.manual_seed(0)


class PINN(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Linear(sizes[i], sizes[i + 1]) for i in range(len(sizes) - 1)
        )
        for layer in self.layers:
            nn.init.xavier_normal_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, x, t):
        h = torch.cat([x, t], dim=1)
        for layer in self.layers[:-1]:
            h = torch.tanh(layer(h))
        return self.layers[-1](h)


def gradient(y, x):
    return torch.autograd.grad(y, x, grad_outputs=torch.ones_like(y), create_graph=True)[0]


model = PINN([2, 40, 40, 40, 1])
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.999)
mse = nn.MSELoss()

x_initial = torch.linspace(0, 1, 100).reshape(-1, 1)
u_initial = torch.sin(np.pi * x_initial)
t_edge = torch.linspace(0, 1, 50).reshape(-1, 1)

history = []
for step in range(STEPS):
    x = torch.rand(500, 1, requires_grad=True)
    t = torch.rand(500, 1, requires_grad=True)
    u = model(x, t)
    residual = gradient(u, t) - ALPHA * gradient(gradient(u, x), x)
    loss_pde = torch.mean(residual**2)
    loss_initial = mse(model(x_initial, torch.zeros_like(x_initial)), u_initial)
    left, right = model(torch.zeros_like(t_edge), t_edge), model(torch.ones_like(t_edge), t_edge)
    loss = loss_pde + 5 * (loss_initial + torch.mean(left**2) + torch.mean(right**2))

    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    history.append(loss.item())
    if step % 500 == 0:
        print(f"step {step}: loss {loss.item():.3e} residual {loss_pde.item():.3e}")

x, t = (grid.reshape(-1, 1) for grid in np.meshgrid(np.linspace(0, 1, 60), np.linspace(0, 1, 60)))
exact = np.exp(-ALPHA * np.pi**2 * t) * np.sin(np.pi * x)
found = model(torch.tensor(x).float(), torch.tensor(t).float()).detach().numpy()
print(f"relative error {np.linalg.norm(found - exact) / np.linalg.norm(exact):.4f}")
