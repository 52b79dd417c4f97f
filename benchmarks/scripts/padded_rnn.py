"""A recurrent network that classifies sentences, each batch padded to its own longest."""

import os

import numpy as np
import torch
import torch.nn as nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

EPOCHS = max(1, round(8 * float(os.environ.get("BENCHMARK_SCALE", 1))))
VOCABULARY, CLASSES = 300, 4

torch.manual_seed(0)
rng = np.random.default_rng(0)
topics = rng.dirichlet(np.full(VOCABULARY - 1, 1.5), CLASSES)


def sentences(count):
    data = []
    for label in rng.integers(CLASSES, size=count):
        length = min(60, 4 + int(rng.gamma(4, 3.5)))
        data.append((torch.tensor(1 + rng.choice(VOCABULARY - 1, length, p=topics[label])), label))
    return data


def collate(batch):
    tokens, labels = zip(*batch)
    lengths = torch.tensor([len(sentence) for sentence in tokens])
    return pad_sequence(tokens, batch_first=True), lengths, torch.tensor(labels)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 32, padding_idx=0)
        self.lstm = nn.LSTM(32, 64, batch_first=True)
        self.dropout = nn.Dropout(0.2)
        self.fc = nn.Linear(64, CLASSES)

    def forward(self, tokens, lengths):
        output, _ = self.lstm(self.embedding(tokens))
        mask = (tokens != 0).unsqueeze(-1).float()
        pooled = (output * mask).sum(dim=1) / lengths.unsqueeze(1)
        return self.fc(self.dropout(pooled))


train_loader = DataLoader(sentences(6000), batch_size=32, shuffle=True, collate_fn=collate)
test_loader = DataLoader(sentences(1000), batch_size=64, collate_fn=collate)
model = Classifier()
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for epoch in range(EPOCHS):
    model.train()
    total_loss = 0
    for tokens, lengths, labels in train_loader:
        optimizer.zero_grad()
        loss = criterion(model(tokens, lengths), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        total_loss += loss.item()

    model.eval()
    correct = 0
    with torch.no_grad():
        for tokens, lengths, labels in test_loader:
            correct += (model(tokens, lengths).argmax(1) == labels).sum().item()
    accuracy = correct / len(test_loader.dataset)
    print(f"epoch {epoch}: loss {total_loss / len(train_loader):.4f} accuracy {accuracy:.3f}")

print(f"accuracy {accuracy:.4f}")
