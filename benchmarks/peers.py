"""The job that times the peer: `torch.compile`, frozen for inference and replayed from a CUDA graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bbkernels.cli.measure import Case, contending, warm_up
from bbkernels.timing import milliseconds

from .jobs import Figures, Job, await_turn
from .rehearsal import duration, workload_of

PEER = "compiled-graph"
COMPILE_PROCESSES = 4  # for each peer, of which several build at once


def inductor_in_turn(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Compiles at once, but runs only in the job's turn.

    On their first call Inductor and cuDNN time their candidates. On a busy GPU they would choose badly, and the
    peer would look slower than it is.
    """
    compiled = torch._dynamo.lookup_backend("inductor")(graph, inputs)

    def run(*arguments: Any) -> Any:
        await_turn()
        return compiled(*arguments)

    return run


def time_peer(case: Case) -> Figures:
    from torch._functorch import config as autograd  # noqa: PLC0415 - these take seconds to import
    from torch._inductor import config as inductor  # noqa: PLC0415

    autograd.force_non_lazy_backward_lowering = True  # or the backward pass would compile in the job's turn
    inductor.compile_threads = COMPILE_PROCESSES
    workload = workload_of(case)
    with contending(PEER, workload, inductor_in_turn):
        step, peak, _ = warm_up(PEER, workload)
        yield PEER, {"milliseconds": milliseconds(step, duration(1.0)), "peak_mib": peak}


def peer(case: Case) -> Job:
    return Job("models", str(case), (PEER,), partial(time_peer, case), limit=1200)
