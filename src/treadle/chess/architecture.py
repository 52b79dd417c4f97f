"""The family of networks that the command line trains, and how each is quantised."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from treadle.chess.features import Chess768, ChessBuckets, ChessBucketsMirrored, FeatureSet
from treadle.chess.threats import Threats

QA, QB = 255, 64  # The usual scales of the first layer and of the second.
WIDEST_LAYER = 1 << 15
LARGEST_SCALE = 1 << 12
MOST_OUTPUT_BUCKETS = 32
OUTCOMES = 3  # A loss, a draw and a win.


class Activation(NamedTuple):
    """An activation of the form `max(x, 0) ** power`, with `x` at most 1 if it `is_clipped`."""

    is_clipped: bool
    power: int


ACTIVATIONS = {
    "screlu": Activation(True, 2),
    "crelu": Activation(True, 1),
    "sqrrelu": Activation(False, 2),
    "relu": Activation(False, 1),
}


class Storage(NamedTuple):
    """The type of a layer's exported weights, and what they are multiplied by."""

    type: str = "f32"
    scale: int = 1


def layer_storage(layers: int, qb: int = QB, quantisation: Sequence[str] = ()) -> list[Storage]:
    """How each layer after the first is stored, parsed from texts such as `i8:64` and `f32`.

    By default a lone layer is i16, and of several the first is i8 and the others are f32.
    """
    texts = quantisation or (["i16"] if layers == 1 else ["i8"] + ["f32"] * (layers - 1))
    if len(texts) != layers:
        raise ValueError(f"the quantisation has {len(texts)} entries, for {layers} later layers")
    storage: list[Storage] = []
    for text in texts:
        match = re.fullmatch(r"(i8|i16|i32)(?::([0-9]{1,9}))?|f32", text)
        if not match or not 1 <= (scale := int(match[2] or qb)) <= LARGEST_SCALE:
            raise ValueError(
                f"a layer's quantisation is f32, or i8, i16 or i32 with a scale from 1 to "
                f"{LARGEST_SCALE} as in i8:64, not {text!r}"
            )
        if match[1] and Storage() in storage:
            raise ValueError("an integer layer cannot follow one of f32")
        storage.append(Storage(match[1], scale) if match[1] else Storage())
    return storage


@dataclass(frozen=True)
class Architecture:
    """The shape of a `Network`, and how it is quantised for export.

        (features -> hidden) x 2 -> layers... -> 1

    The first layer is applied to both players' views of the board. The output times `scale` is in
    centipawns.

    - `king_buckets` has a bucket for each square of the king: 32 entries mirror the board, and 64
      do not. `factoriser` adds weights that all those buckets share while training.
    - `output_buckets` copies of the later layers are chosen among by the number of pieces.
    - `pairwise` clamps each view and multiplies its halves, in place of the first activation.
    - `threats` adds the `Threats` inputs.
    - `wdl_head` makes three outputs: the logits of a loss, a draw and a win.
    - `qa` scales the exported first layer. `quantisation` has an entry such as `"i8:64"` or `"f32"`
      for each later one, where the scale defaults to `qb`.
    """

    hidden: int = 128
    activation: str = "screlu"
    scale: int = 400
    king_buckets: tuple[int, ...] = ()  # 32 entries mirror the board, and 64 do not.
    factoriser: bool = False
    output_buckets: int = 1
    layers: tuple[int, ...] = ()
    _: KW_ONLY
    pairwise: bool = False
    threats: bool = False
    wdl_head: bool = False
    qa: int = QA
    qb: int = QB
    quantisation: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not all(1 <= width <= WIDEST_LAYER for width in (self.hidden, *self.layers)):
            raise ValueError(f"a layer must have from 1 to {WIDEST_LAYER} outputs")
        if self.pairwise and self.hidden % 2:
            raise ValueError(f"pairwise multiplication needs an even width, not {self.hidden}")
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"the activation must be one of {', '.join(ACTIVATIONS)}")
        if len(self.king_buckets) not in (0, 32, 64):
            raise ValueError(
                "a table of king buckets has 32 entries (mirrored) or 64, "
                f"not {len(self.king_buckets)}"
            )
        if not 1 <= self.output_buckets <= MOST_OUTPUT_BUCKETS or self.scale < 1:
            raise ValueError("there can be 1 to 32 output buckets, and the scale must be positive")
        if not (1 <= self.qa <= LARGEST_SCALE and 1 <= self.qb <= LARGEST_SCALE):
            raise ValueError(f"qa and qb must be from 1 to {LARGEST_SCALE}")
        layer_storage(len(self.layers) + 1, self.qb, self.quantisation)

    @property
    def features(self) -> FeatureSet:
        """The pieces' features. Threats have a table of their own."""
        if not self.king_buckets:
            return Chess768()
        kind = ChessBucketsMirrored if len(self.king_buckets) == 32 else ChessBuckets
        return kind(self.king_buckets)

    @property
    def dense_layers(self) -> dict[str, tuple[int, int]]:
        """The numbers of inputs and of outputs per bucket of each later layer, by its name."""
        inputs = [self.hidden if self.pairwise else 2 * self.hidden, *self.layers]
        outputs = [*self.layers, OUTCOMES if self.wdl_head else 1]
        return {f"l{number}": pair for number, pair in enumerate(zip(inputs, outputs), 1)}

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each weight tensor, by its name. The factoriser is left out."""
        inputs = Chess768.inputs * (max(self.king_buckets, default=0) + 1)
        shapes: dict[str, tuple[int, ...]] = {"l0w": (inputs, self.hidden), "l0b": (self.hidden,)}
        if self.threats:
            shapes["l0t"] = Threats.inputs, self.hidden
        for name, (inputs, outputs) in self.dense_layers.items():
            shapes[name + "w"] = inputs, self.output_buckets * outputs
            shapes[name + "b"] = (self.output_buckets * outputs,)
        return shapes

    def __str__(self) -> str:
        inputs = f"{self.shapes['l0w'][0]}{' + threats' * self.threats}"
        widths = [str(outputs) for _, outputs in self.dense_layers.values()]
        parts = [" -> ".join([f"({inputs} -> {self.hidden}) x 2", *widths])]
        parts += ["pairwise"] * self.pairwise
        parts += [self.activation] * bool(self.layers or not self.pairwise)
        parts += ["mirrored" if len(self.king_buckets) == 32 else "not mirrored"]
        parts += [f"{self.output_buckets} output bucket{'s' * (self.output_buckets > 1)}"]
        parts += [f"scale {self.scale}", f"QA {self.qa}", f"QB {self.qb}", *self.quantisation]
        return ", ".join(parts)
