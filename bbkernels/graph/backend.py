"""What `torch.compile(model, backend="bbkernels")` calls. pyproject.toml names it as an entry point."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from .. import private
from ..kernels.runtime.gpu import is_gpu
from ..mode import current_mode, refuse
from ..nn import dispatch
from .nodes import name_of, tensors_of
from .observed import ObservedRun
from .rewrite import rewrite


def compile_graph(
    module: GraphModule, example_inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """Fuse the runs of one of Dynamo's graphs, and compile the rest with Inductor.

    Args:
        module: the graph, which is changed.
        example_inputs: its inputs on the call that is being compiled.
        mode: that of `torch.compile`, for Inductor.
        options: likewise.
    """
    was_off = current_mode() == "off"
    private.guard_compiled_frame(lambda: (current_mode() == "off") == was_off, "bbkernels.fusion is off, or is not")
    if was_off:
        return private.compile_with_inductor(module, example_inputs, mode, options)

    rewriting = rewrite(module, example_inputs)
    refusals: dict[str, tuple[str, str, bool]] = {}  # the first for each reason
    for node in rewriting.refused:
        on_gpu = any(is_gpu(tensor.device) for tensor in tensors_of(node))
        refusals.setdefault(rewriting.reasons[node], (name_of(node), rewriting.reasons[node], on_gpu))
    observed = ObservedRun(module, rewriting)  # before Inductor changes the graph
    compiled = private.compile_with_inductor(module, example_inputs, mode, options)

    def run(*inputs: Any) -> Any:
        if (observer := dispatch.observer.get()) is not None:
            return observed(observer, inputs)
        # Here and not above, so that strict mode raises its own error, and holds for a graph compiled before.
        for refusal in refusals.values():
            refuse(*refusal)
        return compiled(*inputs)

    return run
