"""torch.compile(backend="bbkernels") finds chains in a graph, however its model is written."""

import pkgutil
import re

import pytest
import torch
import torch.nn.functional as F
from backend_helpers import Written, assert_like_eager, chains_in, compiled, conv, fused_convolutions
from helpers import DEVICE, ROOT, assert_close, randn, small_image, small_vgg, trained
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.ops import FrozenBatchNorm2d

import bbkernels
from bbkernels import private
from bbkernels.graph import backend
from bbkernels.kernels.runtime.tally import kernels_run

pytestmark = pytest.mark.usefixtures("without_inductor")


def image(channels=8):
    return randn(2, channels, 6, 6)


def two_layers(function):
    return Written(function, a=conv(), b=conv(size=1), norm=nn.BatchNorm2d(8))


def plain(m, x):
    return m.b(m.a(x).relu()).relu()


def test_the_entry_point_names_the_backend():
    (target,) = re.findall(r'torch_dynamo_backends\]\nbbkernels = "(.*)"', (ROOT / "pyproject.toml").read_text())
    assert pkgutil.resolve_name(target) is backend.compile_graph is torch._dynamo.lookup_backend("bbkernels")


def test_mode_and_options_reach_inductor(monkeypatch):
    given = []
    monkeypatch.setattr(private, "compile_with_inductor", lambda graph, _, *rest: given.append(rest) or graph)
    compiled(torch.sin, mode="max-autotune")(image())
    compiled(torch.cos, options={"epilogue_fusion": False})(image())
    assert given == [("max-autotune", None), (None, {"epilogue_fusion": False})]


def test_modules_functions_and_methods_make_one_chain(rewritings):
    def forward(m, x):
        x = F.conv2d(x, weight=m.a.weight, bias=m.a.bias, padding="same")
        x = m.norm(x)
        x.relu_()
        x = F.dropout(torch.max_pool2d(x, [2, 2]), training=False).float()
        x = F.batch_norm(x, m.other.running_mean, m.other.running_var, training=True, momentum=0.3)
        x = F.avg_pool2d(m.b(F.relu(x, True)), 2)
        return F.adaptive_avg_pool2d(torch.relu(x), 1)

    model = Written(forward, a=conv(3), b=conv(size=1), norm=nn.BatchNorm2d(8), other=nn.BatchNorm2d(8))
    assert_like_eager(model, small_image())
    (chain,) = chains_in(rewritings)
    assert "".join(run.roles for run in chain.runs) == "CNRMNRCARG"


def test_activations_that_are_used_elsewhere_are_outputs_of_one_op(rewritings):
    def forward(m, x):
        maps = []
        for layer in m.layers:
            x = layer(x)
            maps.append(x)  # the ReLU then overwrites the convolution's
        return maps[0], maps[1], maps[3].square().mean()

    model = Written(forward, layers=nn.ModuleList(small_vgg())).requires_grad_(False)
    assert_like_eager(model, small_image())
    (chain,) = chains_in(rewritings)
    assert len(chain.map_names) == 1
    assert fused_convolutions(rewritings) == 2  # nothing takes the later ones


def map_written_through_a_view(m, x):
    y = m.a(x).relu()
    y[:, :2].mul_(-2)
    return m.b(y).relu(), y


def map_written_afterwards(m, x):
    y = m.a(x).relu()
    z = m.b(y).relu()
    return F.leaky_relu(y.sub_(1), 0.5, True), z


def relu_seen_through_a_view(m, x):
    y = m.norm(m.a(x))
    view = y.flatten(1)
    return m.b(y.relu_()).relu(), view


def read_before_the_relu(m, x):
    y = m.a(x)
    kept = y.clone()
    return m.b(y.relu_()).relu(), kept


def input_written(m, x):
    y = m.a(x.relu_()).relu()
    x *= 2
    return m.b(y).relu()


def weight_written_between(m, x):
    y = m.a(x).relu()
    torch.neg(m.b.weight, out=m.b.weight)
    return m.b(y).relu()


def weight_computed_between(m, x):
    y = m.a(x).relu()
    return F.conv2d(y, m.b.weight.flip(0)).relu()


def statistics_read_between(m, x):
    y = m.a(x).relu()
    before = m.norm.running_mean.clone()
    return m.norm(m.b(y)).relu(), before


@pytest.mark.parametrize(
    "forward",
    [
        map_written_through_a_view,
        map_written_afterwards,
        relu_seen_through_a_view,
        input_written,
        weight_written_between,
        statistics_read_between,
    ],
)
def test_what_the_program_writes_is_seen_where_it_would_be(forward, rewritings):
    assert_like_eager(two_layers(forward), image(), backward=False)
    assert fused_convolutions(rewritings) == 2


def gradients_off_between(m, x):
    with torch.no_grad():
        y = m.a(x).relu()
    return m.b(y).relu()


def relu_without_gradients(m, x):
    y = m.norm(m.a(x))
    with torch.no_grad():
        y.relu_()
    return m.b(y).relu()


def shared_norm(m, x):
    return m.a(m.norm(m.b(m.norm(m.a(x)).relu())).relu())


def norm_shared_with_inductor(m, x):
    return m.norm(m.a(m.norm(x).tanh())).relu()


def two_branches_in_turns(m, x):
    y = x.flip(3)
    for layer in (m.a, F.relu, m.b, F.relu):
        x, y = layer(x), layer(y)
    return x, y


def hooked_map(m, x):
    y = m.a(x).relu()
    z = m.b(y).relu()
    y.register_hook(lambda gradient: 3 * gradient)
    return z + y


@pytest.mark.parametrize(
    ("forward", "chains"),
    [
        (read_before_the_relu, 2),
        (weight_computed_between, 2),
        (gradients_off_between, 2),
        (relu_without_gradients, 2),
        (shared_norm, 2),
        (norm_shared_with_inductor, 1),
        (two_branches_in_turns, 2),
        (hooked_map, 2),
    ],
)
def test_a_chain_ends_where_it_must(forward, chains, rewritings):
    assert_like_eager(two_layers(forward), image())
    assert len(chains_in(rewritings)) == chains


def one_axis():
    return nn.Conv1d(8, 8, 5, 2, 2), nn.BatchNorm1d(8), nn.ReLU(), nn.MaxPool1d(2), nn.Conv1d(8, 8, 1), nn.AvgPool1d(2)


def three_axes():
    return nn.BatchNorm3d(8), nn.ReLU(), nn.Conv3d(8, 8, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool3d(1)


def other_geometries():
    dilated = nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=2, padding_mode="circular")
    return (
        nn.ReflectionPad2d(1),
        nn.Conv2d(8, 8, (3, 2)),
        nn.ReLU(),
        nn.MaxPool2d(2, ceil_mode=True),
        dilated,
        nn.ReLU(),
    )


def frozen_norms():
    norm = FrozenBatchNorm2d(8)
    for buffer in norm.buffers():
        buffer.uniform_(0.5, 2)
    return conv(), norm, nn.ReLU(inplace=True), conv(), nn.SyncBatchNorm(8).eval()


@pytest.mark.parametrize(
    ("layers", "size"), [(one_axis, [17]), (three_axes, [3, 4, 2]), (other_geometries, [7, 6]), (frozen_norms, [4, 4])]
)
def test_every_kind_of_layer_that_a_container_fuses(layers, size, rewritings):
    model = trained(nn.Sequential(*layers()))
    assert_like_eager(model, randn(2, 8, *size))
    (chain,) = chains_in(rewritings)
    assert sum(len(run.parts) for run in chain.runs) >= len(model)


def test_a_convolution_that_gains_nothing_is_left_even_in_strict_mode():
    model = two_layers(lambda m, x: m.b(m.a(x).relu().square()).mean())
    with torch.no_grad():
        report = bbkernels.explain(assert_like_eager(model, image(), backward=False), image())
    assert report.share == 0.9 and report.rows[-1].advice == "nothing: PyTorch serves it best"


def test_autocast_that_changes_between_layers(rewritings):
    def forward(m, x):
        with torch.autocast(DEVICE.type, torch.float16):
            y = m.a(x).relu()
        with torch.autocast(DEVICE.type, enabled=False):
            return y, m.b(y.float()).relu()

    model, x = two_layers(forward), image()
    with torch.no_grad():
        ours, theirs = compiled(model)(x), model(x)
    assert [out.dtype for out in ours] == [torch.float16, torch.float32]
    torch.testing.assert_close(ours[0], theirs[0], atol=2e-3, rtol=2e-3)
    assert_close(ours[1], model.b(ours[0].float()).relu())
    assert fused_convolutions(rewritings) == 2


def test_dynamic_sizes_compile_once_and_a_new_setting_is_obeyed(rewritings):
    model = two_layers(lambda m, x: F.max_pool2d(m.norm(m.a(x)).relu(), 2).flatten(1))
    call = assert_like_eager(model, image(), dynamic=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_like_eager(model, randn(3, 8, 10, 10), call=call)
    model.norm.eps, model.norm.momentum = 0.5, 0.7
    assert_like_eager(model, image(), call=call)


@pytest.mark.slow
def test_a_graph_break_and_our_own_container(rewritings):
    def forward(m, x):
        x = m.b(m.ours(x)).relu()
        torch._dynamo.graph_break()
        return m.a(x).relu()

    model = Written(forward, ours=bbkernels.make_layers([8]), a=conv(), b=conv())
    call = assert_like_eager(model, small_image(), fullgraph=False, backward=False)
    with torch.no_grad():
        report = bbkernels.explain(call, small_image())
    assert report.fused and [row.name for row in report.rows] == ["ours", "b .. relu()", "a .. relu()"]
    assert [row.flops for row in report.rows] == [2 * 128 * 8 * 9 * channels for channels in (3, 8, 8)]


def test_the_fusion_mode_is_obeyed_after_compiling():
    model, x = two_layers(plain).requires_grad_(False), image()
    call = compiled(model)
    for mode in ("off", "auto", "off", "strict"):
        with bbkernels.fusion(mode), kernels_run() as kernels:
            assert_close(call(x), model(x))
        assert bool(kernels) == (mode != "off")


def in_a_checkpoint(m, x):
    return m.b(checkpoint(lambda x: m.a(x).relu(), x, use_reentrant=False)).relu()


def unbatched(m, x):
    return m.a(x[0]).relu(), m.b(x).relu()


def reshaped(m, x):
    return m.a(x).transpose_(1, 2), m.b(x).relu()


@pytest.mark.parametrize(
    ("forward", "reason"),
    [(in_a_checkpoint, "checkpoint"), (unbatched, "not a batch"), (reshaped, "changed in place")],
)
def test_what_is_left_has_a_reason_and_strict_mode_raises_it(forward, reason):
    model, x = two_layers(forward), image()
    with bbkernels.fusion("auto"):
        call = assert_like_eager(model, x, backward=False)
    with torch.no_grad():
        report = bbkernels.explain(call, x)
        with pytest.raises(bbkernels.FusionError, match=reason):
            call(x)
    assert not report.fused and 0 < report.share < 0.2
    assert [reason in row.reason for row in report.rows if row.reason] == [True]


def test_transforms_get_pytorchs_operators():
    model, x = two_layers(plain), image()

    def tangent(x):
        return torch.func.jvp(model, (x,), (x.flip(2),))

    with bbkernels.fusion("auto"), torch.no_grad(), kernels_run() as kernels:
        assert_close(compiled(tangent)(x), tangent(x))
    assert not kernels


class Marked(torch.Tensor):
    pass


def test_a_graph_that_takes_a_tensor_subclass_is_left_whole():
    model, x = two_layers(plain), image().as_subclass(Marked)
    with torch.no_grad(), pytest.raises(bbkernels.FusionError, match="takes a Marked"):
        compiled(model)(x)


def test_explain_follows_every_way_to_compile_and_changes_nothing():
    inner, x = two_layers(lambda m, x: m.norm(m.a(x)).relu()), image()
    assert bbkernels.explain(inner, x).share == 0
    assert bbkernels.explain(torch.compile(inner, backend="eager"), x).share == 0
    assert bbkernels.explain(compiled(inner), x).fused
    outer = trained(nn.Sequential(compiled(inner), conv()))
    assert bbkernels.explain(outer, x).share == 0.5
    inner.compile(backend="bbkernels", fullgraph=True)
    assert bbkernels.explain(inner, x).fused
    assert inner.norm.num_batches_tracked == 0
