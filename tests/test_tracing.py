"""torch.compile keeps our kernels. Exporters and tracers get plain operators."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from helpers import (
    DEVICE,
    assert_close,
    assert_like_stock,
    assert_same_story,
    conv_relu,
    randn,
    results,
    small_densenet,
    small_image,
    small_vgg,
    stock,
)
from torch._dynamo import lookup_backend
from torchvision.models.feature_extraction import create_feature_extractor

import bbkernels
from bbkernels.accuracy import projection
from bbkernels.kernels.runtime.tally import kernels_run
from bbkernels.ops import library
from bbkernels.ops.op import Op

pytestmark = pytest.mark.usefixtures("no_tf32")
every_model = pytest.mark.parametrize(
    "build", [small_densenet, lambda: small_vgg()[:-1], lambda: small_vgg(batch_norm=True)]
)


@pytest.fixture(autouse=True)
def _fresh_compiler(poisoned_memory):
    poisoned_memory.undo()
    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


@pytest.fixture
def x():
    return randn(2, 3, 20, 24)


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each real call of an operator."""
    seen, program_of = [], library.program_of

    def spy(text, x, tensors, fake=False):
        seen.extend([] if fake else [(x, tensors, text)])
        return program_of(text, x, tensors, fake)

    monkeypatch.setattr(library, "program_of", spy)
    return seen


def assert_compiles(model, x, calls, **options):
    twin, compiled = copy.deepcopy(model), torch.compile(model, fullgraph=True, **options)
    for training in (True, False):
        calls.clear()
        model.train(training), twin.train(training)
        ours, theirs = results(compiled, x), stock(results, twin, x)
        assert_close((ours, list(model.buffers())), (theirs, list(twin.buffers())))
        assert ours[0].stride() == theirs[0].stride()
        assert calls
    return compiled, twin


@every_model
def test_compile_keeps_our_kernels(build, x, calls):
    assert_compiles(build(), x, calls, backend="aot_eager")


def test_inductor_too(x, calls):
    compiled, twin = assert_compiles(small_densenet(), x, calls)
    with torch.no_grad():
        assert_close(compiled(x), stock(twin, x))


def test_compiled_with_dynamic_sizes(x, calls):
    compiled, twin = assert_compiles(small_densenet(), x, calls, backend="aot_eager", dynamic=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        other = randn(4, 3, 36, 28)
        assert_close(results(compiled, other), stock(results, twin, other))


def test_compiled_dropout_differs_between_calls_and_autocast_holds(x):
    features = small_densenet(drop_rate=0.5).features
    twice = torch.compile(lambda x: (features(x), features(x)), fullgraph=True, backend="aot_eager")
    with torch.autocast(x.device.type, torch.float16):
        first, second = twice(x)
    assert first.dtype == torch.float16
    assert not torch.equal(first, second)


@pytest.mark.parametrize("inputs", [3, 16])
def test_a_compiled_backward_pass_reads_autocasts_copies(inputs):
    def step(model, x):
        with torch.autocast(x.device.type, torch.float16):
            loss = projection(model(x))
        x.data.zero_(), first.weight.data.neg_()
        gradients = torch.autograd.grad(loss, [x, first.weight])
        first.weight.data.neg_()
        return gradients

    model, x = bbkernels.make_layers([8, "M", 8], in_channels=inputs).to(DEVICE), small_image(inputs)
    first, compiled = model[0], torch.compile(model, fullgraph=True, backend="aot_eager")
    ours, eager = (step(call, x.clone().requires_grad_()) for call in (compiled, model))
    assert all(map(torch.equal, ours, eager)) and all(gradient.any() for gradient in ours)


def test_a_compiled_feature_extractor(x, calls):
    extractor = bbkernels.FeatureExtractor(small_vgg().requires_grad_(False), ["0", "3", "8"])
    x, loss = x.contiguous(memory_format=torch.channels_last), lambda maps: sum(map(projection, maps.values()))
    compiled = torch.compile(extractor, fullgraph=True, backend="aot_eager")
    ours, theirs = compiled(x.requires_grad_()), stock(extractor, x)
    assert_close((ours, torch.autograd.grad(loss(ours), x)), (theirs, torch.autograd.grad(loss(theirs), x)))
    assert calls


def test_compile_obeys_a_changed_child(x):
    model = small_densenet().eval()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with bbkernels.fusion("auto"):
        compiled(x)
        model.features.transition1.relu = torch.nn.GELU()
        model.features.pool0.ceil_mode = True
        assert_close(compiled(x), stock(model, x))


def test_a_compiled_block_that_fell_back_recomputes(x):
    model = small_densenet(memory_efficient=True)
    model.features.denseblock1.denselayer1.relu1 = torch.nn.GELU()
    twin, graphs = copy.deepcopy(model), []
    for module in twin.modules():
        module.memory_efficient = False
    backend = lambda graph, inputs: graphs.append(graph.code) or lookup_backend("aot_eager")(graph, inputs)  # noqa: E731
    with bbkernels.fusion("auto"):
        ours = results(torch.compile(model, fullgraph=True, backend=backend), x)
    assert_close((ours, list(model.buffers())), (stock(results, twin, x), list(twin.buffers())))
    assert "checkpoint" in graphs[0]


def test_compile_obeys_a_changed_tf32_setting(x, monkeypatch):
    allowed, forward = [], Op.forward
    monkeypatch.setattr(
        Op, "forward", lambda op, inputs: allowed.append(op.backend.precision.tf32) or forward(op, inputs)
    )
    compiled = torch.compile(small_vgg().requires_grad_(False), fullgraph=True, backend="eager")
    for allow in (True, False):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allow):
            compiled(x)
    assert allowed == [True, False]


def test_a_hook_that_breaks_the_graph(x):
    def story():
        model = small_densenet(block_config=(1, 1))
        model.features.transition1.relu.register_forward_hook(lambda *_: torch._dynamo.graph_break())
        return results(torch.compile(model, backend="eager"), x), list(model.buffers())

    assert_same_story(story, "auto")


def test_compile_obeys_a_patched_class(monkeypatch):
    monkeypatch.setattr(torch.nn.ReLU, "forward", lambda _, x: x.tanh())
    assert_same_story(lambda: torch.compile(conv_relu(), backend="eager", fullgraph=True)(small_image()), "auto")


@pytest.mark.parametrize("name", ["conv2d", "_conv_forward", "forward"])
def test_compile_notices_a_later_patch_wherever_it_does_in_stock(name, monkeypatch):
    def story():
        model, x = conv_relu(), small_image()
        compiled, owner = torch.compile(model, backend="eager"), torch.nn.functional if name == "conv2d" else model[0]
        before, original = compiled(x), getattr(owner, name)
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, lambda *arguments: original(*arguments) / 2)
            assert_close(after := compiled(x), before / 2)
        return after

    assert_same_story(story, "auto")


def jvp(model, x):
    return torch.func.jvp(model, (x,), (x.flip(2),))


def dual(model, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.flip(2)))))


def grad(model, x):
    return torch.func.grad(lambda x: model(x).square().sum())(x)


def vmap(model, x):
    return torch.func.vmap(model)(x[:, None])


@pytest.mark.parametrize("transform", [jvp, dual, grad, vmap])
def test_transforms_inside_compile(transform):
    assert_same_story(lambda: torch.compile(transform, backend="eager")(conv_relu(), small_image()), "auto")


def test_a_dual_tensor_into_a_model_that_was_compiled_before():
    def story():
        compiled = torch.compile(conv_relu(), backend="eager")
        return compiled(small_image()), dual(compiled, small_image())

    assert_same_story(story, "auto")


def test_a_transform_while_another_thread_compiles():
    model, x, found = conv_relu(), small_image(), []

    def backend(graph, _):
        with ThreadPoolExecutor(1) as pool:
            found.append(pool.submit(jvp, model, x).result())
        return graph

    with bbkernels.fusion("auto"):
        torch.compile(lambda x: x + 1, backend=backend)(x)
    assert_close(found, [stock(jvp, model, x)])


def test_opcheck(x, calls):
    model = small_densenet(block_config=(1,))
    torch.compile(model, fullgraph=True, backend="eager")(x.requires_grad_())
    (x, tensors, text), (_, with_running, _) = calls
    torch.library.opcheck(library.chain, (x, tensors, text, None))
    x, tensors = x.detach(), [tensor.detach() for tensor in tensors]
    out, *rest = library.chain(x, tensors, text, None)
    described = text, library.describe_inputs(x, tensors), list(x.shape), list(x.stride())
    saved = library.backward_op(*described, x.device, fake=False).to_save([x, *tensors], [out, *rest])
    torch.library.opcheck(library.chain_backward, ([torch.randn_like(out)], [], saved, *described))
    running = with_running[len(tensors) :]
    torch.library.opcheck(library.update_running, (rest[0], running, [0.1] * (len(running) // 3), x, tensors, text))


def reloaded(script):
    file = io.BytesIO()
    torch.jit.save(script, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


EXPORTERS = {
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "script": lambda model, _: reloaded(torch.jit.script(model)),
    "trace": lambda model, x: reloaded(torch.jit.trace(model, x)),
    "fx": lambda model, _: torch.fx.symbolic_trace(model),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(
    "build",
    [lambda: small_densenet(memory_efficient=True), lambda: bbkernels.VGG(bbkernels.make_layers([512, "M"]), 3, False)],
)
def test_exporters_give_plain_operators(exporter, build, x):
    model = build().to(x.device).eval()
    before = model(x)
    exported = EXPORTERS[exporter](model, x)
    assert "bbkernels::" not in str(exported.graph) and "ops.bbkernels" not in str(exported.graph)
    assert_close(exported(x), before)


def test_create_feature_extractor(x):
    model, name = small_densenet().eval(), "features.denseblock1"
    assert_like_stock(model, x, lambda model, x: create_feature_extractor(model, [name])(x)[name])
    assert_close(create_feature_extractor(model, [name])(x)[name], model.features[:5](x))


def test_a_compiled_model_gives_a_tensor_subclass_to_pytorch():
    class Tagged(torch.Tensor):
        pass

    torch.compiler.reset()
    model, x = conv_relu(), small_image()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with bbkernels.fusion("auto"), kernels_run() as kernels:
        out = compiled(x.as_subclass(Tagged))
    assert type(out) is Tagged and not kernels
    assert_close(out.as_subclass(torch.Tensor), model(x))
