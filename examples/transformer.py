"""A character-level transformer that learns the Zen of Python by heart, and recites from it."""

import codecs
import contextlib

import treadle
from treadle import nn, optim
from treadle.nn import functional as F

with contextlib.redirect_stdout(None):  # Importing this module prints the text.
    import this

CONTEXT, WIDTH, BATCH_SIZE, STEPS = 24, 48, 16, 800

text = codecs.decode(this.s, "rot13")
alphabet = sorted(set(text))
tokens = treadle.tensor([alphabet.index(character) for character in text])


class Block(nn.Module):
    def __init__(self, heads=4):
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x):
        query, key, value = (
            self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.characters = nn.Embedding(len(alphabet), WIDTH)
        self.positions = nn.Parameter(treadle.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, len(alphabet)))

    def forward(self, window):
        return self.head(self.blocks(self.characters(window) + self.positions))


treadle.manual_seed(0)
model = Transformer()
optimizer = optim.AdamW(model.parameters())
scheduler = optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1e-2, total_steps=STEPS)


@treadle.compile
def step():
    """Drawing the batch and clipping the gradient are part of the one native call."""
    starts = treadle.randint(len(tokens) - CONTEXT, (BATCH_SIZE, 1))
    places = starts + treadle.arange(CONTEXT)
    optimizer.zero_grad()
    loss = F.cross_entropy(model(tokens[places]).flatten(0, 1), tokens[places + 1].flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.detach()


@treadle.compile
def advance(window):
    """Drops the window's first character, and appends the likeliest next one."""
    return treadle.cat([window[1:], model(window[None])[:, -1].argmax(dim=-1)])


for count in range(1, STEPS + 1):
    loss = step()
    scheduler.step()
    if count % 200 == 0:
        print(f"step {count}  loss {loss.item():.3f}")

start = text.index("Errors")
window, recited = tokens[start : start + CONTEXT], text[start : start + CONTEXT]
for _ in range(96):
    window = advance(window)
    recited += alphabet[window[-1]]
print(recited)
