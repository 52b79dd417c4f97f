"""A small convolutional network on NumPy images, from a `Dataset` that augments each one."""

import os

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset

EPOCHS = max(1, round(6 * float(os.environ.get("BENCHMARK_SCALE", 1))))

torch.manual_seed(0)
np.random.seed(0)
templates = np.random.randn(10, 6, 3, 3).repeat(4, axis=1).repeat(4, axis=2)
templates = np.concatenate([templates, templates[:, :, ::-1]], axis=2)


class Pictures(Dataset):
    def __init__(self, count, train):
        self.labels = np.random.randint(10, size=count)
        noise = 50 * np.random.randn(count, 24, 24, 3)
        self.images = (128 + 9 * templates[self.labels] + noise).clip(0, 255).astype(np.uint8)
        self.train = train

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        if self.train and np.random.rand() < 0.5:
            image = np.fliplr(image).copy()
        image = torch.from_numpy(image).permute(2, 0, 1).float() / 255.0
        return (image - 0.5) / 0.25, int(self.labels[index])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 12, 3, padding=1)
        self.conv2 = nn.Conv2d(12, 24, 3, padding=1)
        self.pool = nn.MaxPool2d(2)
        self.fc1 = nn.Linear(24 * 6 * 6, 64)
        self.fc2 = nn.Linear(64, 10)

    def forward(self, x):
        x = self.pool(F.relu(self.conv1(x)))
        x = self.pool(F.relu(self.conv2(x)))
        x = F.relu(self.fc1(x.view(x.size(0), -1)))
        return F.log_softmax(self.fc2(x), dim=1)


train_loader = DataLoader(Pictures(5000, train=True), batch_size=32, shuffle=True)
test_loader = DataLoader(Pictures(1000, train=False), batch_size=100)
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

for epoch in range(EPOCHS):
    model.train()
    for batch_index, (data, target) in enumerate(train_loader):
        optimizer.zero_grad()
        loss = F.nll_loss(model(data), target)
        loss.backward()
        optimizer.step()
        if batch_index % 50 == 0:
            print(f"epoch {epoch} batch {batch_index}: loss {loss.item():.4f}")

    model.eval()
    correct = 0
    with torch.no_grad():
        for data, target in test_loader:
            prediction = model(data).argmax(dim=1, keepdim=True)
            correct += prediction.eq(target.view_as(prediction)).sum().item()

print(f"accuracy {correct / len(test_loader.dataset):.4f}")
