"""Sends a training step through Triton's own launcher into mock_driver.c, and holds what arrives against what
the extension's plan would send. test_launchers.py runs it with the mock on the library path."""

import ctypes
import re
import types

import torch
import triton
from compile_for import BF16, CHIPS, launches
from triton.backends.nvidia.driver import CudaDriver

import bbkernels
from bbkernels.kernels.runtime import launchers
from bbkernels.kernels.runtime.compiler import compile_all

CHIP, STREAM = CHIPS[90], 0xABC0


class Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
    )


def parameter_sizes(kernel):
    entry = re.search(r"\.entry \w+\((.*?)\)", kernel.asm["ptx"], re.DOTALL)[1]
    return [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", entry)]


def place(view):
    return view.buffer, view.byte_offset


torch.cuda.current_device = lambda: 0
torch.cuda.get_device_capability = lambda _: (9, 0)
torch.cuda.current_stream = lambda _: types.SimpleNamespace(cuda_stream=STREAM)
triton.runtime.driver.set_active(CudaDriver())
with torch.device("meta"):
    work = launches(bbkernels.DenseNet(12, (1, 1), 24, drop_rate=0.1), (8, 3, 64, 64), BF16, True, CHIP)
kernels, arrived = compile_all(work, CHIP), []


@ctypes.CFUNCTYPE(None, ctypes.POINTER(Config), ctypes.POINTER(ctypes.c_void_p))
def observer(config, parameters):
    sizes, config = parameter_sizes(kernels[len(arrived)]), config.contents
    values = [ctypes.string_at(parameters[index], size) for index, size in enumerate(sizes)]
    arrived.append((tuple(config.grid), config.block[0], config.shared, config.stream, values))


ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "observer").value = ctypes.cast(observer, ctypes.c_void_p).value
launcher = launchers.from_python(work, place, CHIP, torch.device("cuda", 0))
for _ in range(2):
    tensors = [torch.empty(1) for _ in range(1 + max(view.buffer for launch in work for view in launch.views))]
    arrived.clear()
    launcher(tensors)
    for launch, kernel, got in zip(work, kernels, arrived, strict=True):
        slots = launchers.triton_slots(launch, place)
        numbers = [(0 if position < 0 else tensors[position].data_ptr()) + value for position, value in slots]
        values = [
            number.to_bytes(8, "little", signed=True)[:size]
            for number, size in zip(numbers, parameter_sizes(kernel), strict=True)
        ]
        expected = (*launch.grid, 1), 32 * launch.warps, kernel.metadata.shared, STREAM, values
        assert got == expected, f"{launch.name}: {got} != {expected}"
print(f"{len(arrived)} launches agree")
