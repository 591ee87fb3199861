"""Launches hand-written PTX in the simulator. ptxas assembles it too, which proves it valid and gives its registers."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import torch

from bbkernels.kernels.runtime.gpu import gpu_of
from simulator.resources import resources_in_file

#: Every kernel has two pointers, %a and %b, and 16 KB of shared memory at %tile. %mine is the address of the thread's
#: word in `a`, and %slot that of its word in the tile.
FRAME = """
.version 8.4
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 memory[];
.visible .entry kernel(.param .u64 first, .param .u64 second)
{directives}
{{
  .reg .b64 %a, %b, %mine, %d<4>;
  .reg .b32 %thread, %block, %tile, %slot, %r<16>;
  .reg .b16 %h<2>;
  .reg .pred %p, %q;
  ld.param.u64 %a, [first];
  ld.param.u64 %b, [second];
  mov.u32 %thread, %tid.x;
  mov.u32 %block, %ctaid.x;
  mov.u32 %tile, memory;
  mad.wide.u32 %mine, %thread, 4, %a;
  mad.lo.u32 %slot, %thread, 4, %tile;
  {body}
  ret;
}}
"""


def simulated_gpu():
    return gpu_of(torch.device("cpu"))


def registers_of(module):
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(module)
        subprocess.run(["nvcc", "-cubin", "-arch=sm_90a", source, "-o", cubin], check=True)
        return resources_in_file(cubin)["kernel"].registers


def launch(bodies, a, b=None, threads=32, blocks=1, shared=16384, overlaps=False, directives=""):
    """Runs one kernel, or a list of them in turn. Returns the last one's counts."""
    gpu = simulated_gpu()
    plan = gpu.extension.Plan(0)
    for body in [bodies] if isinstance(bodies, str) else bodies:
        module = FRAME.format(body=body, directives=directives)
        gpu.machine.set_registers("kernel", registers_of(module))
        function = gpu.extension.load_kernel(module, "kernel", shared, 0)
        assert plan.add_compiled(function, blocks, 1, threads, shared, overlaps, [(0, 0), (1, 0)])
    return gpu.run(plan, [a, a if b is None else b])[-1][1]


def tensor_map(matrix, box_rows, box_columns):
    """A TMA descriptor, without a swizzle, of a matrix of float32."""
    encoded, (rows, columns) = torch.zeros(128, dtype=torch.uint8), matrix.shape
    sizes, strides = (ctypes.c_uint64 * 2)(columns, rows), (ctypes.c_uint64 * 1)(4 * matrix.stride(0))
    box, steps = (ctypes.c_uint32 * 2)(box_columns, box_rows), (ctypes.c_uint32 * 2)(1, 1)
    out, data, float32 = ctypes.c_void_p(encoded.data_ptr()), ctypes.c_void_p(matrix.data_ptr()), 7
    encode = ctypes.CDLL(simulated_gpu().library).cuTensorMapEncodeTiled
    assert encode(out, float32, 2, data, sizes, strides, box, steps, 0, 0, 0, 0) == 0
    return encoded
