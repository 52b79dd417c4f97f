"""The thread pool: how many, forks, several callers, and repeatable sums."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

import treadle
from benchmarks import build
from treadle.core.threads import available_cpus

PREAMBLE = """
import os, threading, time, treadle
treadle.set_num_threads(3)
x = treadle.ones(3000, 500)
total = treadle.compile(lambda x: (x * 2).sum())
assert total(x).item() == 3e6 and threading.active_count() == 3
"""


def run_script(body):
    script = PREAMBLE + textwrap.dedent(body)
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True, timeout=120)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_starts_helpers_of_its_own():
    run_script("""
        if not (child := os.fork()):
            os._exit(not (total(x).item() == 3e6 and threading.active_count() == 3))
        assert os.waitpid(child, 0)[1] == 0
    """)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_can_make_the_call_that_another_thread_was_in():
    run_script("""
        import signal
        def keep_calling():
            while True:
                total(x)
        threading.Thread(target=keep_calling, daemon=True).start()
        for _ in range(5):
            time.sleep(0.01)
            if not (child := os.fork()):
                signal.alarm(60)
                os._exit(total(x).item() != 3e6)
            assert os.waitpid(child, 0)[1] == 0
    """)


def test_idle_helpers_go_to_sleep_and_wake_again():
    run_script("""
        from treadle.compiler.cpu.pool import thread_pool
        for _ in range(2):
            while not all(thread_pool().asleep[1:3]):
                time.sleep(0.01)
            assert total(x).item() == 3e6
    """)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu.max": "6400000 100000\n"}, 16),
    ],
)
def test_the_default_respects_affinity_and_quota(files, expected, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("treadle.core.threads.fast_cores", lambda: 16)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert available_cpus(tmp_path) == expected


@pytest.mark.parametrize("count", [0, -1, 100_000])
def test_an_impossible_count_is_refused(count):
    with pytest.raises(RuntimeError, match="set_num_threads"):
        treadle.set_num_threads(count)


def test_trainers_on_several_threads_repeat_bit_for_bit(use_threads):
    use_threads(5)
    runs = [build("nnue128:batch=3000,hidden=24") for _ in range(3)]

    def train(run):
        return [run.step(*run.batches[0]).item() for _ in range(100)]

    with ThreadPoolExecutor(len(runs)) as callers:
        first, *others = callers.map(train, runs)
    assert first[-1] < first[0]
    assert others == [first, first]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_can_trace_although_another_thread_was_tracing():
    run_script("""
        import signal
        total = treadle.compile(treadle.sum)
        holder = threading.Thread(target=total._lock.acquire)
        holder.start()
        holder.join()
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(total(x).item() != x.sum().item())
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_a_thread_that_outlives_the_main_one_can_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    script = """if True:
        import threading, treadle
        def train():
            threading.main_thread().join()
            print(treadle.compile(lambda x: (x - x.mean()).exp().sum())(treadle.ones(3)).item())
        threading.Thread(target=train).start()
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3.0\n"
