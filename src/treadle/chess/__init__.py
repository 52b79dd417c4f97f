"""Training data, networks and export for the evaluation functions of chess engines."""

from treadle.chess import schedules
from treadle.chess.architecture import Architecture
from treadle.chess.boards import Attacks, Boards
from treadle.chess.checkpoints import (
    ExportWarning,
    find_checkpoints,
    load_checkpoint,
    save_checkpoint,
)
from treadle.chess.data.epd import read_fens
from treadle.chess.data.files import DataFile, convert, read, write
from treadle.chess.data.shuffling import shuffle
from treadle.chess.data.splitting import split
from treadle.chess.data.stream import Batches
from treadle.chess.data.summary import summarise
from treadle.chess.export import (
    Entry,
    Layout,
    QuantisationError,
    add_factoriser,
    layout_of,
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
from treadle.chess.loading import load_network
from treadle.chess.losses import result_loss, sigmoid_loss, win_rate_loss
from treadle.chess.networks import Affine, FeatureLayer, Network
from treadle.chess.optimizers import bullet_adamw, bullet_ranger
from treadle.chess.runs import plot_runs, read_log
from treadle.chess.scoring import score
from treadle.chess.threats import Threats
from treadle.chess.training import Plan, train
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
    "Attacks",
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
    "Layout",
    "Network",
    "Plan",
    "QuantisationError",
    "Threats",
    "add_factoriser",
    "blended_target",
    "bullet_adamw",
    "bullet_ranger",
    "convert",
    "fens",
    "find_checkpoints",
    "from_fens",
    "game_starts",
    "layout_of",
    "load_checkpoint",
    "load_network",
    "load_weights",
    "material_bucket",
    "merge_factorised",
    "plot_runs",
    "quantise",
    "read",
    "read_fens",
    "read_log",
    "read_quantised",
    "read_weights",
    "result_loss",
    "result_target",
    "save_checkpoint",
    "save_weights",
    "schedules",
    "score",
    "shuffle",
    "sigmoid_loss",
    "split",
    "summarise",
    "train",
    "transpose",
    "uci",
    "usual_layout",
    "weights_of",
    "win_rate_loss",
    "write",
    "write_quantised",
    "write_weights",
]
