"""A character-level transformer that learns made-up sentences, and then writes some."""

import math
import os
import random

import torch
import torch.nn as nn
import torch.nn.functional as F

SCALE = float(os.environ.get("BENCHMARK_SCALE", 1))
STEPS, NEW_TOKENS = max(1, round(700 * SCALE)), max(1, round(1000 * SCALE))
BATCH, BLOCK, WIDTH, HEADS, LAYERS = 16, 32, 64, 4, 2

random.seed(0)
torch.manual_seed(0)
nouns = ["weaver", "loom", "shuttle", "thread", "miller", "river", "wheel", "cloth", "spindle"]
verbs = ["turns", "follows", "carries", "mends", "finds", "pulls"]
text = "".join(
    f"the {random.choice(nouns)} {random.choice(verbs)} a {random.choice(nouns)}. "
    for _ in range(4000)
)
chars = sorted(set(text))
stoi = {char: i for i, char in enumerate(chars)}
data = torch.tensor([stoi[char] for char in text], dtype=torch.long)
splits = {"train": data[: int(0.9 * len(data))], "val": data[int(0.9 * len(data)) :]}


def get_batch(split):
    source = splits[split]
    starts = torch.randint(len(source) - BLOCK, (BATCH,))
    x = torch.stack([source[i : i + BLOCK] for i in starts])
    y = torch.stack([source[i + 1 : i + BLOCK + 1] for i in starts])
    return x, y


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.projection = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("mask", torch.tril(torch.ones(BLOCK, BLOCK)))

    def forward(self, x):
        B, T, C = x.shape
        q, k, v = (
            part.view(B, T, HEADS, C // HEADS).transpose(1, 2)
            for part in self.qkv(x).split(WIDTH, dim=2)
        )
        scores = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
        weights = F.softmax(scores.masked_fill(self.mask[:T, :T] == 0, float("-inf")), dim=-1)
        return self.projection((weights @ v).transpose(1, 2).contiguous().view(B, T, C))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention = Attention()
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.1)
        )

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(len(chars), WIDTH)
        self.positions = nn.Embedding(BLOCK, WIDTH)
        self.blocks = nn.Sequential(*[Block() for _ in range(LAYERS)])
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, len(chars))

    def forward(self, idx, targets=None):
        x = self.tokens(idx) + self.positions(torch.arange(idx.size(1), device=idx.device))
        logits = self.head(self.norm(self.blocks(x)))
        if targets is None:
            return logits, None
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1))

    @torch.no_grad()
    def generate(self, idx, count, temperature=0.8):
        for _ in range(count):
            logits, _ = self(idx[:, -BLOCK:])
            probabilities = F.softmax(logits[:, -1, :] / temperature, dim=-1)
            idx = torch.cat((idx, torch.multinomial(probabilities, num_samples=1)), dim=1)
        return idx


@torch.no_grad()
def estimate_loss():
    model.eval()
    losses = torch.zeros(20)
    for k in range(20):
        losses[k] = model(*get_batch("val"))[1].item()
    model.train()
    return losses.mean()


model = LanguageModel()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
for step in range(STEPS):
    if step % 200 == 0:
        print(f"step {step}: validation loss {estimate_loss():.4f}")
    _, loss = model(*get_batch("train"))
    optimizer.zero_grad(set_to_none=True)
    loss.backward()
    optimizer.step()

model.eval()
written = model.generate(torch.zeros((1, 1), dtype=torch.long), NEW_TOKENS)
print("".join(chars[i] for i in written[0].tolist()))
print(f"validation loss {estimate_loss():.4f}")
