"""One whole program: `python -m benchmarks.fashion_run LIBRARY SEED FOLDER`.

It reads Fashion-MNIST, and trains a 784-128-10 network with Adam. For each goal it prints the first
epoch that ended at that test accuracy, and the time of day. Images stay bytes where they can.
"""

import gzip
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

GOALS = (0.87, 0.88)
BATCH_SIZE = 128
MOST_EPOCHS = 40

Data = tuple[np.ndarray, np.ndarray]


def read(folder: Path, part: str) -> Data:
    images, labels = (
        np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)
        for kind, header in (("images-idx3", 16), ("labels-idx1", 8))
        for path in [folder / f"{part}-{kind}-ubyte.gz"]
    )
    return images.reshape(-1, 784), labels.astype(np.int64)


# Each of these gives the test accuracy after each epoch.


def with_treadle(train: Data, test: Data, seed: int) -> Iterator[float]:
    import treadle
    from treadle import nn
    from treadle.train import Trainer
    from treadle.utils.data import DataLoader, TensorDataset

    def loss(model, batch):
        return nn.functional.cross_entropy(model(batch[0] / 255), batch[1])

    treadle.manual_seed(seed)
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    trainer = Trainer(model, treadle.optim.Adam(model.parameters()), loss, progress=False)
    loader = DataLoader(TensorDataset(*train), BATCH_SIZE, shuffle=True, drop_last=True)
    predict = treadle.compile(lambda images: model(images / 255).argmax(1))
    while trainer.fit(loader):
        yield np.mean(predict(test[0]).numpy() == test[1])


def with_pytorch(train: Data, test: Data, seed: int) -> Iterator[float]:
    """In its fastest form: a fused optimizer, and indexing in place of a `DataLoader`."""
    import torch
    from torch import nn

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    images, labels = map(torch.from_numpy, train)
    while True:
        for rows in torch.randperm(len(images)).unfold(0, BATCH_SIZE, BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(
                model(images.index_select(0, rows) / 255), labels[rows]
            ).backward()
            optimizer.step()
        with torch.no_grad():
            guesses = model(torch.from_numpy(test[0]) / 255).argmax(1)
        yield np.mean(guesses.numpy() == test[1])


def with_scikit_learn(train: Data, test: Data, seed: int) -> Iterator[float]:
    from sklearn.neural_network import MLPClassifier

    train, test = ((images / np.float32(255), labels) for images, labels in (train, test))
    state = np.random.RandomState(seed)  # Given a number, each epoch would shuffle alike.
    model = MLPClassifier([128], alpha=0, batch_size=BATCH_SIZE, random_state=state)
    while True:
        yield model.partial_fit(*train, classes=range(10)).score(*test)


LIBRARIES = {"treadle": with_treadle, "PyTorch": with_pytorch, "scikit-learn": with_scikit_learn}


def main(library: str, seed: str, folder: str) -> None:
    data = read(Path(folder), "train"), read(Path(folder), "t10k")
    accuracies, epoch, accuracy = LIBRARIES[library](*data, int(seed)), 0, 0.0
    for goal in GOALS:
        while accuracy < goal:
            if epoch == MOST_EPOCHS:
                sys.exit(f"{library} did not reach {goal:.0%} in {epoch} epochs")
            epoch, accuracy = epoch + 1, next(accuracies)
        print(epoch, time.time())


if __name__ == "__main__":
    main(*sys.argv[1:])
