"""Trains a classifier of 8 x 8 digits, exports it, and runs it in a C program. It needs `cc`.

The files stay in the folder that is given: `digits.o`, `digits.h`, `main.c` and the program.
"""

import argparse
import subprocess
from pathlib import Path

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import treadle
from treadle import nn, optim
from treadle.nn import functional as F

STEPS = 300

PROGRAM = r"""/* Reads images of 64 numbers each, and prints the digit in each. */
#include <stdio.h>
#include "digits.h"

static char scratch[DIGITS_SCRATCH_BYTES];

int main(void) {
    float pixels[DIGITS_IN_PIXELS_ROW_SIZE];
    int64_t digit;
    for (;;) {
        for (int i = 0; i < DIGITS_IN_PIXELS_ROW_SIZE; i++)
            if (scanf("%f", &pixels[i]) != 1) return 0;
        if (digits_run(pixels, &digit, 1, scratch) != DIGITS_OK) return 1;
        printf("%d\n", (int)digit);
    }
}
"""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, nargs="?", default=Path("digits_in_c"))
folder = parser.parse_args().folder.resolve()

treadle.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
images, held_out_images, labels, held_out_labels = map(
    treadle.tensor, train_test_split(pixels.astype("float32"), digits, random_state=0)
)
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = optim.AdamW(model.parameters(), lr=1e-2)
for _ in range(STEPS):
    optimizer.zero_grad()
    F.cross_entropy(model(images / 16), labels, label_smoothing=0.05).backward()
    optimizer.step()


def classify(pixels):
    """The scaling and the choice of digit are exported with the network."""
    return model(pixels / 16).argmax(dim=1)


folder.mkdir(parents=True, exist_ok=True)
treadle.deploy.export(classify, images[:1], folder / "digits")
(folder / "main.c").write_text(PROGRAM)
subprocess.run(
    ["cc", "-Wall", "-Werror", "main.c", "digits.o", "-o", "main"], cwd=folder, check=True
)

text = "\n".join(" ".join(map(str, image)) for image in held_out_images.tolist())
answers = subprocess.check_output([folder / "main"], input=text, text=True)
found = treadle.tensor([int(line) for line in answers.split()])
print(f"agreement with treadle {(found == classify(held_out_images)).float().mean():.1%}")
print(f"the C program's held-out accuracy {(found == held_out_labels).float().mean():.1%}")
