"""What a run of the benchmarks found. Times are in seconds, and memory is in bytes."""

import json
from dataclasses import asdict, dataclass, field
from typing import Self

from benchmarks.engines import CAPTURED, PEERS


@dataclass
class Timing:
    step: float  # The median.
    first_call: float  # With empty caches.
    memory: int  # The process's peak.
    cached_first_call: float | None = None


@dataclass
class Result:
    """One workload. An engine has a timing only if its answers agreed with PyTorch's."""

    name: str
    group: str
    target: float
    flops: int | None
    timings: dict[str, Timing] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def peers(self) -> list[str]:
        return [engine for engine in PEERS + CAPTURED if engine in self.timings]

    @property
    def fastest_peer(self) -> str | None:
        return min(self.peers, key=lambda engine: self.timings[engine].step, default=None)

    @property
    def ratio(self) -> float | None:
        return self.speed_up("treadle", self.fastest_peer)

    def speed_up(self, engine: str, baseline: str | None) -> float | None:
        if engine in self.timings and baseline in self.timings:
            return self.timings[baseline].step / self.timings[engine].step
        return None


@dataclass
class Search:
    """One search for nearest neighbours."""

    name: str
    treadle: float
    first_call: float  # treadle's, with empty caches.
    scikit_learn: float


@dataclass
class Throughput:
    """One chess network, in positions per second."""

    network: str
    format: str
    from_file: float
    bare: float | None


@dataclass
class Report:
    machine: str
    versions: dict[str, str]
    peak_flops: float  # Per second.
    results: list[Result] = field(default_factory=list)
    import_times: dict[str, float] = field(default_factory=dict)
    searches: list[Search] = field(default_factory=list)
    chess: list[Throughput] = field(default_factory=list)
    studies: dict[str, list[dict[str, str]]] = field(default_factory=dict)  # Tables, by title.
    failed_scripts: dict[str, str] = field(default_factory=dict)  # The reasons, by name.

    def group(self, name: str) -> list[Result]:
        return [result for result in self.results if result.group == name]

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1) + "\n"

    @classmethod
    def from_json(cls, text: str) -> Self:
        report = cls(**json.loads(text))
        report.results = [Result(**fields) for fields in report.results]
        report.searches = [Search(**fields) for fields in report.searches]
        report.chess = [Throughput(**fields) for fields in report.chess]
        for result in report.results:
            result.timings = {name: Timing(**fields) for name, fields in result.timings.items()}
        return report
