"""Compression, splitting, interleaving and skipping."""

import gzip
import itertools
import random
import re
import tracemalloc

import numpy as np
import pytest
import zstandard

from tests.chess.games import EXTENSIONS, expected_bytes, games, read, turns, viriformat, write
from tests.chess.test_damage import mutated
from treadle import chess

COMPRESS = {".gz": gzip.compress, ".zst": zstandard.ZstdCompressor(write_checksum=True).compress}


def games_in(path):
    positions = read(path)
    return [
        (*chess.fens(game[:1]), *game[["move", "score"]].tolist())
        for game in np.split(positions, np.flatnonzero(chess.game_starts(positions))[1:])
    ]


@pytest.mark.parametrize("suffix", COMPRESS)
@pytest.mark.parametrize("format", EXTENSIONS)
def test_compressed_files_read_and_write_like_plain_ones(tmp_path, format, suffix):
    path = write(tmp_path, format, 10)
    data, packed = path.read_bytes(), tmp_path / (path.name + suffix)
    packed.write_bytes(COMPRESS[suffix](data[:101]) + COMPRESS[suffix](data[101:]))
    assert np.array_equal(read(packed, format), read(path, format))
    chess.write(again := tmp_path / f"again{suffix}", chess.read(path, format), format)
    with (gzip if suffix == ".gz" else zstandard).open(again, "rb") as file:
        assert file.read() == data


@pytest.mark.parametrize("suffix", COMPRESS)
def test_a_damaged_compressed_file_is_never_taken_for_whole(tmp_path, suffix):
    data, rng = expected_bytes("viriformat", 5), random.Random(0)
    path, packed = tmp_path / f"a.vf{suffix}", COMPRESS[suffix](data)
    for damaged in [packed[:-1], data, *(mutated(packed, rng) for _ in range(100))]:
        path.write_bytes(damaged)
        try:
            chess.convert(path, new := tmp_path / "new.vf")
        except chess.DataError as error:
            assert re.match(re.escape(str(path)) + r": (byte \d+: |the file is empty)", str(error))
        else:
            assert new.read_bytes() == data and damaged != packed[:-1]
            new.unlink()
        assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", COMPRESS)
def test_a_compressed_file_streams(tmp_path, suffix):
    data = expected_bytes("bulletformat", 5)[:32] * (1 << 15)
    (path := tmp_path / f"a.bf{suffix}").write_bytes(COMPRESS[suffix](data) * 100)
    next(chess.DataFile(path).records())  # Loads the native code.
    tracemalloc.start()
    try:
        assert sum(map(len, chess.DataFile(path).records())) == 100 << 15
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_batches_come_from_a_compressed_file_of_several_spans(tmp_path):
    (plain := tmp_path / "a.vf").write_bytes(expected_bytes("viriformat") * 120)
    (packed := tmp_path / "a.vf.zst").write_bytes(zstandard.compress(plain.read_bytes()))
    first, second = (next(chess.Batches(x, 200_000, shuffle=False)) for x in (plain, packed))
    assert len(chess.DataFile(plain).spans()) > 1 and np.array_equal(first, second)


@pytest.mark.parametrize("format", ["viriformat", "binpack", "plain"])
@pytest.mark.parametrize("memory", [200, 1 << 20])
def test_shuffle_interleaves_whole_games(tmp_path, format, memory):
    path = write(tmp_path, format)
    chess.shuffle([path, path], new := tmp_path / f"new{path.suffix}", seed=0, memory=memory)
    before, after = 2 * games_in(path), games_in(new)
    assert before != after and sorted(before) == sorted(after)
    assert new.stat().st_size <= 2 * path.stat().st_size and len(list(tmp_path.iterdir())) == 2


def test_shuffle_can_part_games(tmp_path, command):
    command("shuffle", write(tmp_path, "viriformat"), "new.vf", "--no-whole-games")
    assert len(games_in(tmp_path / "new.vf")) > 0.9 * len(turns())


def test_split_puts_each_game_in_one_file(tmp_path, command):
    path = write(tmp_path, "viriformat")
    command("split", path, "a.vf", "b.binpack", "--fraction", 0.3)
    kept, held = games_in(tmp_path / "a.vf"), games_in(tmp_path / "b.binpack")
    assert sorted(kept + held) == sorted(games_in(path)) and 4 < len(held) < 20
    command("split", path, "a.bf", "b.bf", "--fraction", 0.3)
    command("convert", "b.binpack", "c.vf")
    command("convert", "c.vf", "c.bf")
    assert (tmp_path / "b.bf").read_bytes() == (tmp_path / "c.bf").read_bytes()


def test_a_game_with_gaps_is_not_split(tmp_path):
    game = max(games(), key=len)
    (path := tmp_path / "a.vf").write_bytes(b"".join(viriformat([x]) for x in game[::2]))
    with pytest.raises(chess.DataError, match="no position falls to it"):
        chess.split(path, tmp_path / "b.vf", tmp_path / "c.vf", fraction=0.5)
    assert list(tmp_path.iterdir()) == [path]


def test_skipping_has_the_chances_given(tmp_path, command):
    (path := tmp_path / "a.bf").write_bytes(expected_bytes("bulletformat") * 10)
    rules = "--filter", "skip=0.2", "--filter", "skip-by-pieces=2-9:1,32:0.5"
    command("convert", path, "b.bf", *rules)
    before, after = (
        np.bincount((read(x)["board"] != 7).sum(axis=1)) for x in (path, tmp_path / "b.bf")
    )
    assert before[:10].any() and not after[:10].any()
    assert after[10:32].sum() / before[10:32].sum() == pytest.approx(0.8, abs=0.02)
    assert after[32] / before[32] == pytest.approx(0.4, abs=0.04)


def test_skipping_differs_from_lap_to_lap_and_resumes(tmp_path):
    file = chess.DataFile(write(tmp_path, "bulletformat"), filter=chess.Filter(skip=0.5))
    first, second = (chess.Batches(file, 1000, shuffle=False) for _ in "12")
    seen = np.concatenate(list(itertools.islice(first, 10))).view("S32")
    assert len(set(seen)) > 0.95 * len(set(np.fromfile(file.path, "S32")))
    second.load_state_dict(first.state_dict())
    assert np.array_equal(next(first), next(second))
