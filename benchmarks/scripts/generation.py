"""A small transformer that learns to count, and then continues prompts with a growing context."""

import os

import torch
import torch.nn as nn
import torch.nn.functional as F

SCALE = float(os.environ.get("BENCHMARK_SCALE", 1))
STEPS, PROMPTS = max(1, round(100 * SCALE)), max(1, round(60 * SCALE))
VOCABULARY, BLOCK, WIDTH = 50, 96, 48

torch.manual_seed(0)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(0.02 * torch.randn(BLOCK, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, text):
        length = text.size(1)
        mask = torch.triu(torch.full((length, length), float("-inf")), diagonal=1)
        return self.head(self.encoder(self.tokens(text) + self.positions[:length], mask=mask))


model = LanguageModel()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
for _ in range(STEPS):
    text = (torch.randint(VOCABULARY, (4, 1)) + torch.arange(BLOCK + 1)) % VOCABULARY
    loss = F.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

model.eval()
right = total = 0
with torch.no_grad():
    for _ in range(PROMPTS):
        text = torch.randint(VOCABULARY, (1, 1))
        while text.size(1) < BLOCK:
            probabilities = F.softmax(model(text)[:, -1] / 0.7, dim=-1)
            token = torch.multinomial(probabilities, 1)
            right += token.item() == (text[0, -1].item() + 1) % VOCABULARY
            total += 1
            text = torch.cat([text, token], dim=1)

print(f"the share of tokens that count on is {right / total:.4f}")
