"""Training data, networks and export for the evaluation functions of chess engines."""

from treadle.chess import schedules
from treadle.chess.boards import Boards
from treadle.chess.checkpoints import (
    ExportWarning,
    find_checkpoints,
    load_checkpoint,
    save_checkpoint,
)
from treadle.chess.data.files import DataFile, convert, read, write
from treadle.chess.data.shuffling import shuffle
from treadle.chess.data.stream import Batches
from treadle.chess.data.summary import summarise
from treadle.chess.export import (
    Entry,
    QuantisationError,
    add_factoriser,
    merge_factorised,
    quantise,
    read_quantised,
    transpose,
    usual_layout,
    write_quantised,
)
from treadle.chess.features import (
    Chess768,
    ChessBuckets,
    ChessBucketsMirrored,
    Factorised,
    FeatureSet,
    blended_target,
    material_bucket,
    result_target,
)
from treadle.chess.formats.bulletformat import RECORD
from treadle.chess.formats.faults import DataError
from treadle.chess.formats.fen import fens, from_fens, uci
from treadle.chess.formats.filters import BINPACK_FILTER, VIRIFORMAT_FILTER, Filter
from treadle.chess.formats.games import game_starts
from treadle.chess.formats.positions import POSITION
from treadle.chess.integer import IntegerNetwork
from treadle.chess.networks import Affine, Architecture, FeatureLayer, Network
from treadle.chess.training import Plan, bullet_adamw, sigmoid_loss, train
from treadle.chess.weights import (
    load_weights,
    read_weights,
    save_weights,
    weights_of,
    write_weights,
)

__all__ = [
    "BINPACK_FILTER",
    "POSITION",
    "RECORD",
    "VIRIFORMAT_FILTER",
    "Affine",
    "Architecture",
    "Batches",
    "Boards",
    "Chess768",
    "ChessBuckets",
    "ChessBucketsMirrored",
    "DataError",
    "DataFile",
    "Entry",
    "ExportWarning",
    "Factorised",
    "FeatureLayer",
    "FeatureSet",
    "Filter",
    "IntegerNetwork",
    "Network",
    "Plan",
    "QuantisationError",
    "add_factoriser",
    "blended_target",
    "bullet_adamw",
    "convert",
    "fens",
    "find_checkpoints",
    "from_fens",
    "game_starts",
    "load_checkpoint",
    "load_weights",
    "material_bucket",
    "merge_factorised",
    "quantise",
    "read",
    "read_quantised",
    "read_weights",
    "result_target",
    "save_checkpoint",
    "save_weights",
    "schedules",
    "shuffle",
    "sigmoid_loss",
    "summarise",
    "train",
    "transpose",
    "uci",
    "usual_layout",
    "weights_of",
    "write",
    "write_quantised",
    "write_weights",
]
