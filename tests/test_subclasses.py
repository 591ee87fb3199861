"""accelerate keeps a container's own class, as a base of its new one."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
import torchvision
from helpers import assert_close, conv_relu, randn, results, small_image, trained
from torch import nn
from torch.ao.nn.intrinsic import ConvReLU2d
from torchvision.models import densenet
from torchvision.ops import Conv2dNormActivation

import bbkernels
from bbkernels.nn import DenseBlock, FusedSequential, Transition

pytestmark = [pytest.mark.usefixtures("no_tf32"), pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")]
#: How to build each, and the class of ours that it gains.
MODELS = {
    "unit": (lambda: Conv2dNormActivation(8, 8), FusedSequential),
    "nested": (lambda: nn.Sequential(Conv2dNormActivation(8, 8), Conv2dNormActivation(8, 8, 1)), FusedSequential),
    "block": (lambda: densenet._DenseBlock(1, 8, 1, 4, 0), DenseBlock),
    "transition": (lambda: densenet._Transition(8, 4), Transition),
}
every_model = pytest.mark.parametrize("name", MODELS)


def accelerated_and_twin(name):
    twin = trained(MODELS[name][0]()).eval()
    return bbkernels.accelerate(copy.deepcopy(twin)), twin


class Scaled(nn.Sequential):
    factors: list[int]

    def __init__(self, *layers):
        super().__init__(*layers)
        self.factors = []

    @torch.jit.export
    def scaled(self, x: torch.Tensor) -> torch.Tensor:
        return self.forward(x) * (2 + len(self.factors))


@every_model
def test_it_is_fused_and_an_instance_of_both_classes(name):
    (model, twin), x = accelerated_and_twin(name), small_image(8)
    assert isinstance(model, type(twin)) and isinstance(model, MODELS[name][1])
    assert bbkernels.explain(model, x).fused
    assert_close(results(model.train(), x), results(twin.train(), x))


@every_model
def test_copies_and_replicas_stay_fused(name):
    (model, twin), x = accelerated_and_twin(name), small_image(8)
    model(x)
    pickled = [pickle.loads(pickle.dumps(model, protocol)) for protocol in (1, pickle.HIGHEST_PROTOCOL)]
    for other in (copy.copy(model), copy.deepcopy(model), model._replicate_for_data_parallel(), *pickled):
        assert type(other) is type(model)
        assert_close(other(x), twin(x))


def test_a_saved_model_loads_in_a_fresh_process(tmp_path):
    twin = trained(torchvision.models.DenseNet(4, (1, 1), 8, 1, num_classes=3)).eval()
    twin.features.append(trained(Conv2dNormActivation(10, 10)).eval())
    model, x = bbkernels.accelerate(copy.deepcopy(twin)), randn(1, 3, 16, 16)
    torch.save((model, x, model(x)), tmp_path / "model.pt")
    program = """
import sys, torch, torchvision
model, x, expected = torch.load(sys.argv[1], weights_only=False)
import bbkernels
assert isinstance(model.features[-1], torchvision.ops.Conv2dNormActivation)
assert isinstance(model.features.denseblock1, torchvision.models.densenet._DenseBlock)
assert isinstance(model.features.denseblock1, bbkernels.nn.DenseBlock)
torch.testing.assert_close(model(x), expected, rtol=1e-2, atol=1e-2)
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "model.pt"], check=True)


def test_a_class_that_gained_a_forward_since_it_was_pickled_keeps_it(monkeypatch):
    saved, x = pickle.dumps(bbkernels.accelerate(Scaled(*conv_relu()))), small_image()
    namespace = {"nn": nn, "__name__": __name__}
    exec("class Scaled(nn.Sequential):\n    def forward(self, x): return x", namespace)
    monkeypatch.setitem(globals(), "Scaled", namespace["Scaled"])
    assert pickle.loads(saved)(x) is x


@every_model
def test_torchscript_and_fx(name):
    (model, twin), x = accelerated_and_twin(name), small_image(8)
    for traced in (torch.jit.script(model), torch.fx.symbolic_trace(model)):
        assert_close(traced(x), twin(x))


@every_model
@pytest.mark.parametrize("inside", [False, True])
def test_compile_keeps_our_kernels(name, inside, poisoned_memory):
    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    poisoned_memory.undo()
    torch.compiler.reset()
    (model, twin), x, graphs = accelerated_and_twin(name), small_image(8), []
    model = FusedSequential(model, twin[:0] if name == "nested" else Scaled()) if inside else model
    assert_close(torch.compile(model, backend=backend, fullgraph=True)(x), twin(x))
    assert "bbkernels" in graphs[0] and "conv2d" not in graphs[0]


def test_its_own_methods_attributes_and_constructor_work():
    model, x = bbkernels.accelerate(Scaled(*conv_relu())), small_image()
    assert_close(model.scaled(x), 2 * model(x))
    assert_close(torch.jit.script(model).scaled(x), 2 * model(x))
    assert isinstance(model[:1], Scaled) and bbkernels.explain(model[:2], x).fused
    transition, twin = accelerated_and_twin("transition")
    assert repr(transition) == repr(twin) == repr(type(transition)(8, 4))
    assert bbkernels.explain(transition[:3], small_image(8)).fused


def test_inside_a_fused_sequence_it_needs_no_accelerate():
    model = trained(FusedSequential(Conv2dNormActivation(3, 8), Conv2dNormActivation(8, 8)))
    assert bbkernels.explain(model, small_image()).fused


class OwnForward(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + 1


class Inherits(OwnForward):
    pass


class OwnCall(nn.Sequential):
    def __call__(self, x):
        return super().__call__(x) + 1


class Shortened(nn.Sequential):
    def __iter__(self):
        return iter([self[0]])


class Assigned(nn.Sequential):
    forward = nn.Identity.forward


class Registers(nn.Sequential):
    def __init_subclass__(cls):
        raise TypeError("no subclasses")


@pytest.mark.parametrize("kind", [OwnForward, Inherits, OwnCall, Shortened, Assigned, Registers, ConvReLU2d])
def test_a_subclass_that_may_differ_keeps_its_class_and_its_result(kind):
    child, x = kind(*conv_relu()), small_image()
    expected = child(x)
    assert_close(bbkernels.accelerate(FusedSequential(child))(x), expected)
    assert type(child) is kind


def test_a_depthwise_convolution_is_left_alone():
    assert type(bbkernels.accelerate(Conv2dNormActivation(8, 8, groups=8))) is Conv2dNormActivation
