"""Finds the wrong labels in a data set by the size of each sample's own gradient."""

import treadle
from treadle import nn, optim
from treadle.func import functional_call, grad, vmap
from treadle.nn import functional as F

SAMPLES, FEATURES, CLASSES, WRONG = 1000, 10, 4, 30

treadle.manual_seed(0)
labels = treadle.randint(CLASSES, (SAMPLES,))
x = 1.5 * treadle.randn(CLASSES, FEATURES)[labels] + treadle.randn(SAMPLES, FEATURES)
spoiled = treadle.randperm(SAMPLES)[:WRONG]
labels[spoiled] = (labels[spoiled] + 1) % CLASSES

model = nn.Sequential(nn.Linear(FEATURES, 32), nn.Tanh(), nn.Linear(32, CLASSES))
optimizer = optim.Adam(model.parameters(), lr=1e-2)
for _ in range(30):
    optimizer.zero_grad()
    F.cross_entropy(model(x), labels).backward()
    optimizer.step()


def loss(parameters, sample, label):
    return F.cross_entropy(functional_call(model, parameters, sample), label)


parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}
gradients = vmap(grad(loss), in_dims=(None, 0, 0))(parameters, x, labels)
for name, gradient in gradients.items():
    print(f"{name}: gradients of shape {list(gradient.shape)}")

norms = treadle.cat([gradient.flatten(1) for gradient in gradients.values()], dim=1).norm(dim=1)
found = set(norms.topk(WRONG).indices.tolist()) & set(spoiled.tolist())
print(f"of {WRONG} wrong labels, the {WRONG} largest gradients find {len(found)}")
