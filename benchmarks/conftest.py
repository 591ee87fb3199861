import gc
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch

from bbkernels.cli.measure import ROUNDS, Rounds, median_of_rounds

from . import store


@pytest.fixture(autouse=True)
def _on_an_empty_gpu() -> Iterator[None]:
    if not torch.cuda.is_available():
        pytest.skip("measuring speed needs a GPU")
    yield
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture
def rounds(benchmark: Any) -> Rounds:
    """Has pytest-benchmark run the rounds. A round is many calls; the file of results gets the time of one."""

    def run(one_round: Callable[[], float]) -> float:
        times: list[float] = []
        benchmark.pedantic(lambda: times.append(one_round()), rounds=ROUNDS)
        return median_of_rounds(iter(times).__next__)

    return run


def skip_if_recorded(section: str, name: str, *contenders: str) -> None:
    if all(store.has(section, name, contender) for contender in contenders):
        pytest.skip(f"already in {store.PATH.name}")
