"""A factorisation machine that predicts clicks from categorical fields, on made-up data.

Its tables have sparse gradients, so a step costs the rows that it looks up, not the whole table.
"""

import treadle
from treadle import nn, optim
from treadle.nn import functional as F

FIELDS, CATEGORIES, RANK = 4, 100, 4
EPOCHS, BATCH_SIZE = 5, 500


class FactorisationMachine(nn.Module):
    def __init__(self, spread):
        super().__init__()
        self.weights = nn.Embedding(FIELDS * CATEGORIES, 1, sparse=True)
        self.factors = nn.Embedding(FIELDS * CATEGORIES, RANK, sparse=True)
        for table in self.parameters():
            nn.init.normal_(table, std=spread)

    def forward(self, features):
        # The dot products of all pairs of fields, summed in time linear in their number.
        factors = self.factors(features)
        pairs = (factors.sum(dim=1).square() - factors.square().sum(dim=1)).sum(dim=1) / 2
        return self.weights(features).sum(dim=(1, 2)) + pairs


def make_data(count):
    """Each field's category as a row of the tables, and clicks drawn from the hidden model."""
    features = treadle.randint(CATEGORIES, (count, FIELDS)) + CATEGORIES * treadle.arange(FIELDS)
    return features, treadle.bernoulli(hidden(features).sigmoid())


def held_out_accuracy(predictor):
    return ((predictor(held_out_features) > 0) == held_out_clicks).float().mean().item()


treadle.manual_seed(0)
hidden = FactorisationMachine(spread=0.8).requires_grad_(False)
features, clicks = make_data(50_000)
held_out_features, held_out_clicks = make_data(10_000)
print(f"the model that made the data scores {held_out_accuracy(hidden):.1%}")

model = FactorisationMachine(spread=0.1)
optimizer = optim.SparseAdam(model.parameters(), lr=0.03)


@treadle.compile
def step(x, y):
    optimizer.zero_grad()
    F.binary_cross_entropy_with_logits(model(x), y).backward()
    optimizer.step()


for epoch in range(1, EPOCHS + 1):
    for x, y in zip(features.split(BATCH_SIZE), clicks.split(BATCH_SIZE)):
        step(x, y)
    print(f"epoch {epoch}  held-out accuracy {held_out_accuracy(model):.1%}")
