"""Reads a CSV file with pandas, and learns to predict one of its columns from the others.

Numbers are standardised, and a missing one becomes the mean. Each value of a column of text gets a
row in a sparse layer. Without a file, it uses the table of wines that comes with scikit-learn.
"""

import argparse

import pandas as pd
from sklearn.datasets import load_wine

import treadle
from treadle import nn, optim
from treadle.nn import functional as F

STEPS, BATCH_SIZE, WIDTH = 1000, 32, 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv", nargs="?", help="a table with a header row")
parser.add_argument("--target", help="the column of classes (default: the last)")
options = parser.parse_args()

try:
    table = pd.read_csv(options.csv) if options.csv else load_wine(as_frame=True).frame
except (OSError, ValueError) as error:
    parser.error(f"cannot read {options.csv}: {error}")
target = options.target or table.columns[-1]
if target not in table:
    parser.error(f"there is no column {target!r}; choose from {', '.join(table.columns)}")
table = table.dropna(subset=target).sample(frac=1, random_state=0)
if len(table) < 4:
    parser.error(f"{options.csv} has only {len(table)} rows with a class")
codes, classes = pd.factorize(table.pop(target))
labels = treadle.tensor(codes)
cut = len(table) * 3 // 4  # The rest is held out, so it has no say in how columns are encoded.

numeric = table.select_dtypes("number")
scaled = ((numeric - numeric[:cut].mean()) / numeric[:cut].std().replace(0, 1)).fillna(0)
numbers = treadle.tensor(scaled, dtype=treadle.float32)

text = table.drop(columns=numeric.columns)
categories, known = treadle.empty(text.shape, dtype=treadle.int64), 0
for slot, (_, column) in enumerate(text.items()):
    values = pd.Index(column[:cut].dropna().unique())
    positions = treadle.tensor(values.get_indexer(column))  # -1, an empty slot, if new or missing.
    categories[:, slot] = positions.where(positions < 0, positions + known)
    known += len(values)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.numbers = nn.Linear(numbers.shape[1], WIDTH)
        self.categories = nn.SparseLinear(known, WIDTH, bias=False)
        self.head = nn.Linear(WIDTH, len(classes))

    def forward(self, numbers, categories):
        return self.head(F.relu(self.numbers(numbers) + self.categories(categories)))


treadle.manual_seed(0)
model = Classifier()
optimizer = optim.AdamW(model.parameters(), lr=3e-3)
print(nn.utils.summary(model, numbers[:BATCH_SIZE], categories[:BATCH_SIZE]))


@treadle.compile
def step():
    rows = treadle.randint(cut, (BATCH_SIZE,))
    optimizer.zero_grad()
    F.cross_entropy(model(numbers[rows], categories[rows]), labels[rows]).backward()
    optimizer.step()


for _ in range(STEPS):
    step()

predicted = model(numbers[cut:], categories[cut:]).argmax(dim=1)
print(f"held-out accuracy {(predicted == labels[cut:]).float().mean().item():.1%}")
