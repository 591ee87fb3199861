"""Runs every Hopper kernel, in every mode, for compute-sanitizer. `make sanitize` calls it.

The GPU is made out to have three processors, so that small images still go round each ring many times.
"""

import dataclasses

import torch

import bbkernels
from bbkernels.kernels import hopper_rules, tiles
from bbkernels.kernels.chip import chip_of
from bbkernels.nn import dispatch

chip = dataclasses.replace(chip_of(torch.device("cuda", 0)), processors=3)
assert chip.hopper_kernels
dispatch.chip_of = lambda _: chip
hopper_rules.prefers_halo = lambda *_: True
tiles.prefers_cudnn = lambda *_: False

for model, shape in (
    (bbkernels.DenseNet(32, (4,), 64), (2, 3, 61, 245)),
    (bbkernels.make_layers([64, 64, "M", 128, 128, "M"]), (2, 3, 37, 53)),
    (bbkernels.make_layers([64, 64, 128, 64], batch_norm=True), (2, 3, 19, 29)),
):
    x = torch.randn(shape).to("cuda", torch.bfloat16)
    with bbkernels.fusion("strict"):
        model.to(x)(x).float().sum().backward()
        model.requires_grad_(False).eval()(x)
        model(x.requires_grad_()).float().sum().backward()
    print("ran", {name for row in bbkernels.explain(model, x).rows for name in row.kernels if "hopper" in name})
torch.cuda.synchronize()
