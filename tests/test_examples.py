"""Short versions of the examples."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import DEVICE, randn, small_densenet
from test_score_map import narrow_vgg

import bbkernels

EXAMPLES = Path(__file__).parents[1] / "examples"
FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="needs dataset-fashion-mnist, or its folder in FASHION_MNIST")
def test_the_loss_falls_as_it_does_in_plain_pytorch(tmp_path):
    script = example("train_fashion_mnist")
    images, labels = script["load"](FASHION_MNIST, "t10k", DEVICE)
    images = torch.nn.functional.avg_pool2d(images, 4)
    model = bbkernels.DenseNet(16, (2,), 48, num_classes=10, stem="cifar", in_channels=1).to(DEVICE)
    assert bbkernels.explain(model, images[:2]).fused
    runs = script["compare"](model, (images[:1536], labels[:1536]), (images[-64:], labels[-64:]), 2, 64)
    ours, theirs = (torch.tensor(run["losses"]) for run in runs.values())
    assert ours[-8:].mean() < 0.8 * ours[:4].mean()
    assert (ours - theirs).abs().mean() < 0.03
    script["plot"](runs, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").stat().st_size > 0


@pytest.mark.slow
@pytest.mark.usefixtures("without_inductor")
def test_perceptual_loss(rewritings):
    distance = pytest.importorskip("lpips").LPIPS(net="vgg", pnet_rand=True, verbose=False).to(DEVICE)
    losses = example("perceptual_loss")["recover"](distance, randn(1, 3, 16, 16).tanh(), 2)
    assert losses[-1] < losses[0]
    assert [len(rewriting.chains) for rewriting in rewritings] == [2]


def test_dense_evaluation_averages_over_positions_flips_and_scales(monkeypatch):
    model, photos, maps = narrow_vgg(), randn(1, 3, 70, 80), []

    def score_map(x):
        maps.append((x, bbkernels.VGG.score_map(model, x)))
        return maps[-1][1]

    monkeypatch.setattr(model, "score_map", score_map)
    with bbkernels.fusion("off"):  # the interpreter is slow on images of this size
        probabilities = example("dense_evaluation")["probabilities"](model, photos, (224, 280))
    assert [x.shape[2:] for x, _ in maps] == [(224, 256)] * 2 + [(280, 320)] * 2
    assert torch.equal(maps[1][0], maps[0][0].flip(3))
    torch.testing.assert_close(probabilities, sum(scores.mean((2, 3)).softmax(1) for _, scores in maps) / 4)


def test_a_3d_densenet_learns(on_reference):
    model = small_densenet(spatial_dims=3, in_channels=1, num_classes=2)
    losses = example("volumes")["train"](model, batch=4, size=16, steps=12)
    assert losses[-1] < 0.9 * losses[0]


def test_fine_tuning_leaves_the_norms_alone():
    script = example("fine_tune")
    model = script["adapt"](small_densenet(), 3)
    norm, stem = model.features.norm5.running_mean.clone(), model.features.conv0.weight.clone()
    script["fine_tune"](model, 2, 24, DEVICE.type)
    assert torch.equal(model.features.norm5.running_mean, norm)
    assert not torch.equal(model.features.conv0.weight, stem)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--fsdp"]])
def test_torchrun(flags):
    processes = str(torch.cuda.device_count() or 2)
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        processes,
    ]
    printed = subprocess.check_output(
        [*command, EXAMPLES / "distributed.py", *flags], env=os.environ | {"TRITON_INTERPRET": "0"}, text=True
    )
    losses = [float(line.split()[-1]) for line in printed.splitlines() if line.startswith("step")]
    assert losses[-1] < losses[0]
