"""Finds the architecture of a file that does not record one, and refuses to guess between two."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from treadle.chess.architecture import OUTCOMES, WIDEST_LAYER, Architecture
from treadle.chess.export import ALIGNMENT, layout_of, padding, raw_layout
from treadle.chess.formats.faults import DataError, PathLike
from treadle.chess.weights import Weights

_USUAL_WIDTHS = 32  # Engines' widths are multiples of this.
_USUAL_OUTPUT_BUCKETS = range(1, 17)
_USUAL_KING_BUCKETS = range(1, 33)


def architecture_of_layers(path: PathLike, layers: Weights, given: dict[str, Any]) -> Architecture:
    """Infers an architecture from the shapes of a weight file's tensors, and the fields `given`."""
    numbers = range(sum(name.endswith("b") for name in layers))
    hidden, *widths, outputs = (len(layers[f"l{number}b"]) for number in numbers)
    if widths:
        buckets = max(widths[0] // len(layers["l2w"]), 1)
    elif "output_buckets" in given:
        buckets = given["output_buckets"]
    elif "wdl_head" in given or outputs % OUTCOMES:
        buckets = outputs // OUTCOMES if given.get("wdl_head") else outputs
    else:
        raise DataError(
            f"{path}: its {outputs} outputs may be buckets or a win/draw/loss head; "
            f"give --output-buckets {outputs} or --wdl-head"
        )
    found: dict[str, Any] = {
        "hidden": hidden,
        "factoriser": "l0f" in layers,
        "output_buckets": buckets,
        "layers": tuple(width // buckets for width in widths),
        "pairwise": len(layers["l1w"]) == hidden,
        "threats": "l0t" in layers,
        "wdl_head": outputs == OUTCOMES * buckets,
    }
    architecture = Architecture(**found | given)
    if (inputs := len(layers["l0w"])) != (expected := architecture.features.inputs):
        raise DataError(
            f"{path}: the network has {inputs} inputs, not {expected}; "
            "give the table of king buckets that it was trained with"
        )
    return architecture


def architecture_of_export(path: PathLike, given: dict[str, Any]) -> tuple[Architecture, bool]:
    """The one architecture with the fields `given` that fits the file, and whether that is raw."""
    size = Path(path).stat().st_size
    for is_raw in [True] if Path(path).name == "raw.bin" else [False, True]:
        if fits := list(_fits([size] if is_raw else _ends(path, size), given, is_raw)):
            break
    else:
        raise DataError(
            f"{path}: the file ends at byte {size}, which fits no width of this kind of network; "
            "give the options that it was trained with"
        )
    # A usual width that needs no table of king buckets is no accident.
    complete = [x for x in fits if x.king_buckets == given.get("king_buckets", ())]
    if any(x.hidden % _USUAL_WIDTHS == 0 for x in complete):
        fits = complete
    if len(fits) > 1 or not complete:
        choices = "; or ".join(_options(x, x not in complete) for x in fits)
        raise DataError(f"{path}: its size does not tell the network. Give {choices}")
    return fits[0], is_raw


def _options(architecture: Architecture, needs_table: bool) -> str:
    table = f" --king-buckets with a table of {max(architecture.king_buckets, default=0) + 1}"
    return (
        f"--hidden {architecture.hidden} --output-buckets {architecture.output_buckets}"
        f"{' --wdl-head' * architecture.wdl_head}{table * needs_table}"
    )


def _ends(path: PathLike, size: int) -> list[int]:
    """Where the weights may end: before bullet's padding, or else anywhere among final zeros."""
    if size % ALIGNMENT or not size:
        return [size]
    with open(path, "rb") as file:
        file.seek(size - ALIGNMENT)
        tail = file.read()
    lengths = range(ALIGNMENT - 1, -1, -1)
    texts = [size - n for n in lengths if n and tail.endswith(padding(size - n))]
    if texts and size - texts[0] >= len(b"bull"):  # Fewer letters could be a weight, by chance.
        return texts[:1]
    return texts + [size - n for n in lengths if tail.endswith(bytes(n))]


def _fits(ends: list[int], given: dict[str, Any], is_raw: bool) -> Iterator[Architecture]:
    """Yields the architectures whose file would end at one of `ends`.

    It tries the options as given at any width, and each usual variant of them at a usual width.
    """
    choices: dict[str, list[Any]] = {
        "king_buckets": [(count - 1,) * 32 if count > 1 else () for count in _USUAL_KING_BUCKETS],
        "output_buckets": list(_USUAL_OUTPUT_BUCKETS),
        "wdl_head": [False, True],
    }
    choices = {name: values for name, values in choices.items() if name not in given}
    for number, values in enumerate(itertools.product(*choices.values())):
        fields: dict[str, Any] = given | dict(zip(choices, values))
        small, large = (_size(_with_width(fields, n), is_raw) for n in (2, 4))
        step = (large - small) // 2
        for end in ends:
            more, left_over = divmod(end - small, step)
            hidden = 2 + more
            if "hidden" in given:
                is_likely = hidden == given["hidden"]
            else:
                is_likely = not number or hidden % _USUAL_WIDTHS == 0
            is_possible = 1 <= hidden <= WIDEST_LAYER and not (given.get("pairwise") and more % 2)
            if not left_over and is_likely and is_possible:
                yield _with_width(fields, hidden)


def _with_width(fields: dict[str, Any], hidden: int) -> Architecture:
    fields = fields | {"hidden": hidden}
    return Architecture(**fields)


def _size(architecture: Architecture, is_raw: bool) -> int:
    layout, shapes = layout_of(architecture), architecture.shapes
    entries = raw_layout(layout) if is_raw else layout
    return sum(math.prod(shapes[entry.name]) * entry.dtype.itemsize for entry in entries)
