"""Every name of PyTorch's that we use and that is not public API.

If a release of PyTorch drops one that `_find` looks up, the package still imports, and every run falls back with that
reason.
"""

import inspect
import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

Function = TypeVar("Function", bound=Callable[..., Any])
ModuleClass = TypeVar("ModuleClass", bound=type[nn.Module])

#: The dictionaries in a module's `__dict__`.
CHILD_REGISTRY = "_modules"
TENSOR_REGISTRIES = ("_parameters", "_buffers")
HOOK_REGISTRIES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
#: The name under which `Module.__call__` is defined.
MODULE_CALL_NAME = "_wrapped_call_impl"
#: The method of a module that runs its hooks and its `forward`.
CALL_IMPLEMENTATION = "_call_impl"
#: The method to which `Conv2d.forward` leaves its work.
CONV_FORWARD = "_conv_forward"
#: What a convolution pads by, as `F.pad` takes it, unless it pads with zeros.
CONV_PADDING = "_reversed_padding_repeated_twice"
#: The child in which the wrapper that `torch.compile` returns keeps the model.
COMPILED_CHILD = "_orig_mod"
#: F.max_pool2d and its like are closures that this module makes.
FUNCTIONAL_CLOSURES_MODULE = "torch._jit_internal"
#: The operator that a traced TorchScript module calls to convolve.
TRACED_CONVOLUTION = "_convolution"
#: The functions with which torch.func and forward-mode AD begin, in a graph of Dynamo's.
TRANSFORM_ENTRIES = (
    "_vmap_increment_nesting",
    "_grad_increment_nesting",
    "_jvp_increment_nesting",
    "_enter_dual_level",
)

#: How often a tensor has been changed in place. It raises RuntimeError for an inference tensor.
version_of = attrgetter("_version")

_missing: list[str] = []


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        _missing.append(name.replace(":", "."))
        return None


TensorGuards = _find("torch._C._dynamo.guards:TensorGuards")
functorch_is_active = _find("torch._C:_are_functorch_transforms_active")
is_legacy_batched = _find("torch._C:_functorch.is_legacy_batchedtensor")
count_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack")
count_function_modes = _find("torch._C:_len_torch_function_stack")
function_modes = _find("torch.overrides:_get_current_function_mode_stack")
DefaultDeviceMode = _find("torch.utils._device:DeviceContext")
DispatchMode: Any = _find("torch.utils._python_dispatch:TorchDispatchMode") or object
tree_map = _find("torch.utils._pytree:tree_map")
tree_leaves = _find("torch.utils._pytree:tree_leaves")
_is_fx_tracing = _find("torch.fx._symbolic_trace:is_fx_symbolic_tracing")
#: False during `autograd.grad` and `backward(inputs=...)`.
backward_reaches_every_leaf = _find("torch.autograd:_is_checkpoint_valid")
_will_execute = _find("torch._C:_will_engine_execute_node")
_saved_tensors_hooks = _find("torch._C:_autograd._top_saved_tensors_default_hooks")
#: What Dynamo may record in place of F.pad.
builtin_pad = _find("torch._C:_nn.pad")
current_stream: Any = _find("torch._C:_cuda_getCurrentRawStream") if torch.backends.cuda.is_built() else None
_MODULE_CALL = nn.Module.__call__

# These change as a program runs, so the functions below read them afresh.
_find("torch.compiler:_is_exporting_flag")
_find("torch.autograd.forward_ad:_current_level")
for _hooks in ("forward_pre", "forward", "backward_pre", "backward"):
    _find(f"torch.nn.modules.module:_global_{_hooks}_hooks")

#: None, unless a name that `_find` looked up is gone. Nothing that rests on those names may be used then.
WHY_UNSUPPORTED = f"torch {torch.__version__} lacks {_missing[0]}, which bbkernels needs" if _missing else None


def is_exporting() -> bool:
    # Not torch.compiler.is_exporting(), which Dynamo 2.11 takes to be true under torch.compile as well.
    return torch.compiler._is_exporting_flag


def is_fx_tracing() -> bool:
    # FX replaces Module.__call__ while it traces, which is quicker to see than its flag.
    return not is_dynamo_compiling() and nn.Module.__call__ is not _MODULE_CALL and _is_fx_tracing()


def is_transforming() -> bool:
    """Whether torch.func or forward-mode AD is at work."""
    return bool(functorch_is_active() or torch.autograd.forward_ad._current_level >= 0)


def engine_needs(node: Any) -> bool:
    """Whether the backward pass that is running has a use for the gradient that goes into a node of its graph."""
    try:
        return bool(_will_execute(node))
    except RuntimeError:  # its answer for a leaf whose gradient `autograd.grad` is to return
        return True


def has_saved_tensors_hooks() -> bool:
    """As under checkpointing and offloading."""
    return _saved_tensors_hooks(False) is not None


def process_group_named(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def backend_of(group: Any) -> str:
    return str(group._get_backend_name())


def inside_ddp() -> bool:
    """Whether a DistributedDataParallel is running its forward pass."""
    return nn.parallel.DistributedDataParallel._active_ddp_module is not None


def has_global_hooks() -> bool:
    state = torch.nn.modules.module
    return bool(
        state._global_forward_pre_hooks
        or state._global_forward_hooks
        or state._global_backward_pre_hooks
        or state._global_backward_hooks
    )


def children_of(module: Any) -> list[tuple[str, nn.Module]]:
    """Unlike `named_children`, this lists a child as often as it was added."""
    return list(module._modules.items())


def child_registry(module: nn.Module) -> dict[str, Any]:
    return module._modules


def parameter_registry(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_registry(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def state_dict_version(version: int) -> Callable[[ModuleClass], ModuleClass]:
    """A class decorator that sets the version which a `state_dict` records in its metadata."""

    def decorate(kind: ModuleClass) -> ModuleClass:
        kind._version = version
        return kind

    return decorate


def inductor_freezing(enabled: bool) -> AbstractContextManager[Any]:
    """Within it, Inductor may treat weights as constants."""
    return torch._inductor.config.patch(freezing=enabled)


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# The rest serves the torch.compile backend. By the time that it is called, the compiler has been imported.


def is_plain_fake(value: Any) -> bool:
    """Whether Dynamo's value stands for a plain tensor or parameter, and not for a subclass."""
    return type(value) is torch._subclasses.FakeTensor


def has_storage(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor)


def is_higher_order(target: Any) -> bool:
    """Whether it is an operator that takes graphs, as checkpoints and autograd functions become."""
    return isinstance(target, torch._ops.HigherOrderOperator)


def is_mutating_operator(target: Any) -> bool:
    """Whether it is one of `torch.ops`, and may write an argument."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return any(is_mutating_operator(getattr(target, name)) for name in target.overloads())
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


def versions_kept(tensors: list[torch.Tensor]) -> AbstractContextManager[Any]:
    """Within it, autograd does not count the writes to these tensors."""
    return torch.autograd._unsafe_preserve_version_counter(tuple(t for t in tensors if not t.is_inference()))


def size_when_compiled(size: Any) -> int:
    """Without a guard. A size that depends on data counts as 1."""
    return size if isinstance(size, int) else size.node.hint or 1


def compile_with_inductor(graph: Any, inputs: Any, mode: str | None, options: Any) -> Callable[..., Any]:
    """As `torch.compile` does by default."""
    compiled: Callable[..., Any] = torch._TorchCompileInductorWrapper(mode, options, None)(graph, inputs)
    return compiled


def guard_compiled_frame(holds: Callable[[], bool], description: str) -> None:
    """Has Dynamo compile the frame that it is compiling again, on a call on which `holds()` is false."""
    if torch._guards.TracingContext.try_get() is None:  # a backend that is called by itself
        return

    def build(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [description], None)

    torch._dynamo.guards.install_guard(torch._dynamo.source.GlobalStateSource().make_guard(build))


def compiler_of(module: nn.Module) -> Any:
    """What compiles the graphs of a module that `torch.compile` returned, or whose `compile` was called, or None."""
    backend: Any
    if COMPILED_CHILD in module._modules:
        backend = getattr(vars(module).get("dynamo_ctx"), "callback", None)
    elif inspect.isfunction(module._compiled_call_impl):
        backend = inspect.getclosurevars(module._compiled_call_impl).nonlocals.get("callback")
    else:
        return None
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return getattr(backend, "compiler_fn", backend)


def compiled_like(wrapper: Any, module: nn.Module) -> nn.Module:
    """The module, with the backend and the options of one that `torch.compile` returned."""
    compiled: nn.Module = wrapper.dynamo_ctx(module)
    return compiled
