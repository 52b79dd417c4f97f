"""A convolutional classifier with batch normalisation and dropout, on 8 x 8 handwritten digits."""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import treadle
from treadle import nn, optim
from treadle.nn import functional as F

EPOCHS, BATCH_SIZE = 10, 32

treadle.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
pixels = (pixels / 16).astype("float32").reshape(-1, 1, 8, 8)
parts = train_test_split(pixels, digits, train_size=42 * BATCH_SIZE, random_state=0)
images, held_out_images, labels, held_out_labels = map(treadle.tensor, parts)

model = nn.Sequential(
    nn.Conv2d(1, 16, kernel_size=3, padding=1, bias=False),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Conv2d(16, 32, kernel_size=3),
    nn.ReLU(),
    nn.Flatten(),
    nn.Dropout(0.1),
    nn.Linear(32 * 2 * 2, 10),
)
optimizer = optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)


@treadle.compile
def step(x, y):
    """Each call also updates the running statistics, and draws a new dropout mask."""
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()


for epoch in range(1, EPOCHS + 1):
    model.train()
    for rows in treadle.randperm(len(images)).split(BATCH_SIZE):
        step(images[rows], labels[rows])
    scheduler.step()

    model.eval()
    with treadle.no_grad():
        accuracy = (model(held_out_images).argmax(dim=1) == held_out_labels).float().mean().item()
    print(f"epoch {epoch:2}  held-out accuracy {accuracy:.1%}")
