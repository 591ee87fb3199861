"""The same tests run on a GPU, under `python -m simulator`, and otherwise in Triton's interpreter."""

import os

import pytest
import torch
from helpers import COMPILED, ON_GPU

if not COMPILED:
    os.environ["TRITON_INTERPRET"] = "1"
    import interpreter

    interpreter.mend()

import bbkernels
from bbkernels.kernels.runtime.recording import Layout
from bbkernels.kernels.tuning_file import choices_for
from bbkernels.nn import dispatch
from bbkernels.ops.cache import forget_programs

GUARD = 256
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not ON_GPU:
            item.add_marker(pytest.mark.skip("needs a GPU"))
        if item.get_closest_marker("simulator") and (ON_GPU or not COMPILED):
            item.add_marker(pytest.mark.skip("needs `python -m simulator`"))
        if item.get_closest_marker("compiled") and not COMPILED:
            item.add_marker(pytest.mark.skip("needs a GPU or `python -m simulator`"))


@pytest.fixture(autouse=True, scope="session")
def _nothing_tuned(tmp_path_factory):
    """Whatever the developer has tuned stays out of the tests, and of their child processes."""
    os.environ["BBKERNELS_CACHE"] = str(tmp_path_factory.mktemp("tuning"))


@pytest.fixture
def cache_folder(tmp_path, monkeypatch, fresh_programs):
    """For tests that tune."""
    monkeypatch.setenv("BBKERNELS_CACHE", str(tmp_path / "cache"))
    choices_for.cache_clear()
    yield tmp_path / "cache"
    choices_for.cache_clear()


@pytest.fixture(autouse=True)
def _strict_and_seeded():
    """No test passes by falling back, unless it asks to."""
    torch.manual_seed(0)
    with bbkernels.fusion("strict"):
        yield


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    """Fresh buffers hold NaN, between guard bands that must survive. Undo the patch to measure memory."""
    plain, bands = Layout.empty, []

    def empty(layout, device):
        faked = type(torch.empty(0)) is not torch.Tensor  # as while torch.compile traces
        if torch.device(device).type == "meta" or faked or layout.span > 2**24:
            return plain(layout, device)
        raw = torch.full((layout.span * layout.dtype.itemsize + 2 * GUARD,), 255, dtype=torch.uint8, device=device)
        bands.extend([raw[:GUARD], raw[-GUARD:]])
        inner = raw.untyped_storage()[GUARD:-GUARD]
        return torch.empty(0, dtype=layout.dtype, device=device).set_(inner, 0, layout.shape, layout.strides)

    with monkeypatch.context() as patch:
        patch.setattr(Layout, "empty", empty)
        yield patch
    assert not bands or all(bool((band == 255).all()) for band in bands), "a kernel wrote outside its buffer"


@pytest.fixture
def fresh_programs():
    """For tests that change how programs are built."""
    forget_programs()
    yield
    forget_programs()


@pytest.fixture
def no_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def on_reference(monkeypatch, fresh_programs):
    """Schedules run on the reference primitives, which are quick, and take float64."""
    monkeypatch.setattr(dispatch, "why_no_kernels", lambda *_: None)
    monkeypatch.setattr(dispatch, "chip_of", lambda _: None)


@pytest.fixture
def rewritings(poisoned_memory, no_tf32, monkeypatch):
    """A fresh compiler, and what our backend makes of each graph."""
    from bbkernels.graph import backend

    if "bbkernels" not in torch.compiler.list_backends():  # a clone that is not installed has no entry point
        torch._dynamo.register_backend(backend.compile_graph, "bbkernels")
    poisoned_memory.undo()
    torch.compiler.reset()
    seen = []
    rewrite = backend.rewrite
    monkeypatch.setattr(backend, "rewrite", lambda *given: seen.append(rewrite(*given)) or seen[-1])
    with torch.compiler.config.patch(force_disable_caches=True):
        yield seen


@pytest.fixture
def without_inductor(rewritings, monkeypatch):
    """AOTAutograd still traces the graph, and PyTorch's operators then run what Inductor would compile."""
    aot_eager = torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr(bbkernels.private, "compile_with_inductor", lambda graph, inputs, *_: aot_eager(graph, inputs))
