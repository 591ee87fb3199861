"""Compiles what the rules choose for a chip, without that chip: `python compile_for.py 89`."""

import sys
from functools import partial

import torch

import bbkernels
from bbkernels.kernels.backend import Backend, Precision
from bbkernels.kernels.chip import Chip
from bbkernels.kernels.runtime.compiler import compile_all
from bbkernels.kernels.runtime.recording import Launch, Layout
from bbkernels.nn.chain import Chain
from bbkernels.nn.head import HEADS
from bbkernels.nn.reader import Reader
from bbkernels.nn.runs import find_runs
from bbkernels.ops.program import Program
from bbkernels.ops.shapes import Described
from simulator.resources import spills_in_loops
from simulator.settings import CHIPS as SIMULATED_CHIPS

CHIPS = SIMULATED_CHIPS | {100: Chip(100, 148, 232448)}
BF16, FP16 = Precision(torch.bfloat16, autocast=True), Precision(torch.float16, autocast=True)
TF32, FP32 = Precision(torch.float32, tf32=True), Precision(torch.float32)


def launches(model, shape, precision, training, chip, input_gradient=True):
    children = [*model.features.named_children(), *(HEADS[2] if isinstance(model, bbkernels.DenseNet) else [])]
    model.train(training)
    chain, x = (
        Chain(find_runs(children, False, Reader()), Reader()),
        torch.empty(shape, device="meta", requires_grad=input_gradient),
    )
    backend = Backend(x.device, precision, chip)
    program = Program(chain.signature_cache.compute(chain.tensors()), Described.of(x), backend, grad=training)
    recordings = [backend.record(op.forward_schedule, op.input_layouts) for op in program.ops]
    if training:
        recordings += [backend.record(op.backward_schedule, list(op.saved_layouts.values())) for op in program.ops]
    if program.tracked:
        inputs = [op.output_layouts["affines"] for op in program.ops]
        inputs += [Described.of(chain.tensors()[slot]).layout for slot in program._running_slots]
        inputs.append(Layout((1,), (1,), torch.float32))  # the momentum
        schedule = partial(program.update_schedule, program.tracked, [0] * len(program.tracked))
        recordings.append(backend.record(schedule, inputs))
    return [work for recording in recordings for work in recording.work if isinstance(work, Launch)]


def cases():
    with torch.device("meta"):
        densenet = bbkernels.DenseNet121()
        narrow = bbkernels.DenseNet(12, (16, 16, 16), 24, drop_rate=0.2, stem="cifar")
        others = [
            bbkernels.DenseNet161(),
            bbkernels.DenseNet(32, (4, 4), bottleneck=False),
            bbkernels.VGG16(),
            bbkernels.VGG11_BN(),
        ]
    yield densenet, (256, 3, 224, 224), BF16
    yield densenet, (4096, 3, 224, 224), FP16  # 64-bit offsets
    yield densenet, (256, 3, 224, 224), FP32
    for precision in (BF16, TF32):
        yield narrow, (64, 3, 32, 32), precision
        yield from ((model, (batch, 3, 224, 224), precision) for model in (densenet, *others) for batch in (1, 128))


def spilling(chip):
    """The kernels of the usual DenseNets' training steps that spill registers inside a loop."""
    with torch.device("meta"):
        sizes = {bbkernels.DenseNet121(): 224, bbkernels.DenseNet161(): 224}
        sizes[bbkernels.DenseNet(12, (16, 16, 16), 24, stem="cifar")] = 32
    steps = [launches(model, (256, 3, size, size), BF16, True, chip, False) for model, size in sizes.items()]
    work = [launch for step in steps for launch in step]
    kernels = dict(zip(compile_all(work, chip), work, strict=True))
    return [f"{launch.name} {launch.constants}" for kernel, launch in kernels.items() if spills_in_loops(kernel.kernel)]


def main(capability):
    chip, work = CHIPS[capability], []
    for model, shape, precision in cases():
        precision = FP16 if precision == BF16 and capability < 80 else precision
        work += [launch for training in (False, True) for launch in launches(model, shape, precision, training, chip)]
    kernels = dict(zip(compile_all(work, chip), work, strict=True))  # raises if one needs more than the chip has
    for kernel, launch in kernels.items():
        if launch.constants.get("MATH") == "bf16" and launch.name.endswith(
            ("conv", "conv_backward", "weight_gradient")
        ):
            assert "mma" in kernel.asm["ptx"], f"{launch.name} does not use the tensor cores"
    if chip.multiplies and capability != 100:
        assert not (found := spilling(chip)), "These spill in a loop:\n" + "\n".join(found)
    print(f"{len(kernels)} kernels compile for sm_{capability}")


if __name__ == "__main__":
    main(int(sys.argv[1]))
