"""Every benchmark by name, and the `name:size=value,...` notation that picks one."""

import dataclasses
import re

from benchmarks.programs.autoencoder import Autoencoder
from benchmarks.programs.contrastive import Contrastive
from benchmarks.programs.credit_risk import CreditRisk
from benchmarks.programs.deepfm import Deepfm
from benchmarks.programs.diffusion import Diffusion
from benchmarks.programs.dqn import Dqn
from benchmarks.programs.flow import Flow
from benchmarks.programs.forecaster import Forecaster
from benchmarks.programs.heartbeat import Heartbeat
from benchmarks.programs.message_passing import MessagePassing
from benchmarks.programs.mixture_density import MixtureDensity
from benchmarks.programs.neural_ode import NeuralOde
from benchmarks.programs.point_cloud import PointCloud
from benchmarks.programs.ppo import Ppo
from benchmarks.programs.radiance import Radiance
from benchmarks.programs.ratings import Ratings
from benchmarks.programs.residual import Residual
from benchmarks.programs.segmentation import Segmentation
from benchmarks.programs.sentiment import Sentiment
from benchmarks.programs.sessions import Sessions
from benchmarks.programs.tagger import Tagger
from benchmarks.programs.vae import Vae
from benchmarks.programs.word_vectors import WordVectors
from benchmarks.workload import Workload
from benchmarks.workloads.dense import Mnist, Tabular, TabularInference, Tiny, TinyInference, Wide
from benchmarks.workloads.gpt import Gpt
from benchmarks.workloads.lenet import Lenet
from benchmarks.workloads.pinn import Pinn
from benchmarks.workloads.sparse import Fm, Nnue128, Nnue1024


def _by_name(*classes: type[Workload]) -> dict[str, type[Workload]]:
    return {re.sub(r"\B(?=[A-Z])", "_", cls.__name__).lower(): cls for cls in classes}


GROUPS = {
    "workloads": _by_name(Tiny, Tabular, Mnist, Wide, Pinn, Nnue128, Nnue1024, Fm, Lenet, Gpt),
    "programs": _by_name(
        Autoencoder,
        Contrastive,
        CreditRisk,
        Deepfm,
        Diffusion,
        Dqn,
        Flow,
        Forecaster,
        Heartbeat,
        MessagePassing,
        MixtureDensity,
        NeuralOde,
        PointCloud,
        Ppo,
        Radiance,
        Ratings,
        Residual,
        Segmentation,
        Sentiment,
        Sessions,
        Tagger,
        Vae,
        WordVectors,
    ),
    "inference": _by_name(TinyInference, TabularInference),
}
CATALOGUE = {name: cls for group in GROUPS.values() for name, cls in group.items()}


def group_of(specification: str) -> str:
    name = specification.partition(":")[0]
    return next(group for group, members in GROUPS.items() if name in members)


def describe_sizes(name: str) -> str:
    return ",".join(f"{size}={value}" for size, value in vars(CATALOGUE[name]()).items())


def parse(specification: str) -> Workload:
    """The workload that text such as `tabular:batch=1000,hidden=100` names."""
    name, _, overrides = specification.partition(":")
    if name not in CATALOGUE:
        raise ValueError(f"no benchmark is named {name!r}; choose from {', '.join(CATALOGUE)}")
    workload = CATALOGUE[name]()
    for override in overrides.split(",") if overrides else ():
        size, _, value = override.partition("=")
        if size not in vars(workload):
            raise ValueError(f"{name} has no size {size!r}; it has {describe_sizes(name)}")
        if not value.isdecimal() or int(value) == 0:
            raise ValueError(f"{name}: {size} must be a positive whole number, not {value!r}")
        workload = dataclasses.replace(workload, **{size: int(value)})
    return workload
