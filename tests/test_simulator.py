"""The simulator on small kernels of hand-written PTX: what they compute, what it counts, and what it refuses."""

import math

import pytest
import torch
from ptx import launch, simulated_gpu, tensor_map

pytestmark = [pytest.mark.simulator, pytest.mark.core]
NAN, INF = math.nan, math.inf


def words(count=32):
    return torch.arange(count, dtype=torch.int32)


def compute(instructions, first, second=0, third=0):
    """%r0 after `instructions` on %r1, %r2 and %r3, as unsigned bits. A float goes in as its float32 bits."""
    operands = [bits(value) if isinstance(value, float) else value for value in (first, second, third)]
    a = torch.tensor([*operands, 0]).to(torch.int32)
    launch(f"ld.global.v4.b32 {{%r1, %r2, %r3, %r4}}, [%a]; {instructions}; st.global.b32 [%a], %r0;", a, threads=1)
    return int(a[0]) % 2**32


def bits(value):
    return int(torch.tensor(value).view(torch.int32)) % 2**32


@pytest.mark.parametrize(
    ("instructions", "operands", "expected"),
    [
        ("mad.lo.s32 %r0, %r1, %r2, %r3", (-3, 5, 1), -14),
        ("mul.hi.u32 %r0, %r1, %r2", (-1, 16), 15),
        ("mul.hi.s32 %r0, %r1, %r2", (-1, 16), -1),
        ("div.s32 %r0, %r1, %r2", (-7, 2), -3),
        ("rem.u32 %r0, %r1, %r2", (-7, 10), 9),
        ("shr.s32 %r0, %r1, %r2", (-8, 40), -1),
        ("shr.u32 %r0, %r1, %r2", (-8, 28), 15),
        ("add.u32 %r0, %r1, %r2; shr.u32 %r0, %r0, 1", (-1, 3), 1),  # the carry out of 32 bits is lost
        ("bfe.s32 %r0, %r1, %r2, %r3", (0xF0, 4, 4), -1),
        ("bfi.b32 %r0, %r1, %r2, 8, 4", (0xFA, 0x1111), 0x1A11),
        ("prmt.b32 %r0, %r1, %r2, 0xB540", (-0x7F000000 + 0x11, 0x3322), 0xFF332211),
        ("shf.l.wrap.b32 %r0, %r1, %r2, %r3", (-0x10000000, 1, 36), 0x1F),
        ("mov.b32 {%h0, %h1}, %r1; mov.b32 %r0, {%h1, %h0}", (0x12345678,), 0x56781234),
        ("fma.rn.f32 %r0, %r1, %r2, %r3", (1 + 2**-12, 1 + 2**-12, -1.0), 2**-11 + 2**-24),  # rounds once
        ("max.f32 %r0, %r1, %r2", (NAN, 2.0), 2.0),
        ("max.NaN.f32 %r0, %r1, %r2", (2.0, NAN), NAN),
        ("setp.ltu.f32 %p, %r1, %r2; selp.b32 %r0, 1, 0, %p", (NAN, 0.0), 1),
        ("setp.ne.f32 %p, %r1, %r2; selp.b32 %r0, 1, 0, %p", (NAN, 0.0), 0),
        ("cvt.rn.bf16x2.f32 %r0, %r1, %r2", (1 + 2**-8, 1 + 3 * 2**-8), 0x3F803F82),  # ties go to even
        ("cvt.rn.relu.f16x2.f32 %r0, %r1, %r2", (-1.0, 1e6), 0x00007C00),
        ("cvt.rna.tf32.f32 %r0, %r1", (1 + 2**-11,), 1 + 2**-10),
        ("cvt.rzi.s32.f32 %r0, %r1", (-2.75,), -2),
    ],
)
def test_an_instruction_computes_what_ptx_defines(instructions, operands, expected):
    assert compute(instructions, *operands) == (bits(expected) if isinstance(expected, float) else expected % 2**32)


def test_lanes_that_diverge_come_together_for_a_shuffle():
    a = words()
    body = """
      mov.u32 %r0, 0;
      mov.u32 %r1, 0;
    again:
      add.u32 %r0, %r0, %r1;
      add.u32 %r1, %r1, 1;
      setp.le.u32 %p, %r1, %thread;
      @%p bra again;
      shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1;
      st.global.b32 [%mine], %r0;
    """
    launch(body, a)
    assert a.tolist() == [sum(range((lane ^ 1) + 1)) for lane in range(32)]


@pytest.mark.parametrize("barrier", ["bar.sync 0;", ""])
def test_warps_trade_values_only_across_a_barrier(barrier):
    a = words(64)
    body = f"""
      st.shared.b32 [%slot], %thread;
      {barrier}
      xor.b32 %r0, %slot, 128;
      ld.shared.b32 %r1, [%r0];
      st.global.b32 [%mine], %r1;
    """
    launch(body, a, threads=64)
    assert torch.equal(a, words(64) ^ 32) == bool(barrier)


@pytest.mark.parametrize("wait", ["cp.async.wait_all;", ""])
def test_an_asynchronous_copy_lands_only_in_its_wait(wait):
    a = torch.arange(32.0)
    copy = "cp.async.ca.shared.global [%slot], [%mine], 4;"
    launch(f"{copy} {wait} ld.shared.b32 %r0, [%slot]; st.global.b32 [%mine], %r0;", a)
    assert torch.equal(a, torch.arange(32.0)) if wait else a.isnan().all()


TMA_LOAD = """
  setp.eq.u32 %p, %thread, 0;
  @%p mbarrier.init.shared::cta.b64 [%tile+1024], 1;
  @%p mbarrier.arrive.expect_tx.shared::cta.b64 _, [%tile+1024], {bytes};
  mov.s32 %r0, 4;
  mov.s32 %r1, -1;
  @%p cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
      [%tile], [%b, {{%r0, %r1}}], [%tile+1024];
  bar.sync 0;
wait:
  mbarrier.try_wait.parity.shared::cta.b64 %q, [%tile+1024], 0;
  @!%q bra wait;
  ld.shared.b32 %r2, [%slot];
  st.global.b32 [%mine], %r2;
"""


def test_tma_loads_a_box_with_zeros_beyond_the_tensor():
    a = torch.arange(1.0, 81).view(10, 8)
    out, matrix = a[:4], a[4:]
    launch(TMA_LOAD.format(bytes=128), a, tensor_map(matrix, 4, 8))
    assert torch.equal(out, torch.nn.functional.pad(matrix[:3, 4:], (0, 4, 1, 0)))


def test_expecting_more_bytes_than_tma_brings_is_a_deadlock():
    a = torch.zeros(10, 8)
    with pytest.raises(RuntimeError, match=r"(?s)deadlock.*try_wait"):
        launch(TMA_LOAD.format(bytes=256), a, tensor_map(a, 4, 8))


#: Stores %r8 to %r11 as the accumulator of a warp's 16 rows of 8 columns.
STORE_PRODUCT = """
  shr.u32 %r0, %thread, 5;
  and.b32 %r1, %thread, 31;
  mad.wide.u32 %d0, %r0, 512, %b;
  mad.wide.u32 %d0, %r1, 8, %d0;
  st.global.v2.b32 [%d0], {%r8, %r9};
  st.global.v2.b32 [%d0+256], {%r10, %r11};
"""


def small_integers(*shape):
    return torch.randint(-4, 5, shape).bfloat16()


def core_matrices(matrix):
    """[rows, 16] as blocks of 8 rows by 16 bytes, the two halves of a row's group next to each other."""
    return matrix.view(-1, 8, 2, 8).transpose(1, 2).flatten()


def test_mma_multiplies_what_ldmatrix_loads():
    left, right, out = small_integers(16, 16), small_integers(8, 16), torch.zeros(16, 8)
    body = """
      mad.wide.u32 %d0, %thread, 16, %a;
      mad.lo.u32 %r0, %thread, 16, %tile;
      cp.async.ca.shared.global [%r0], [%d0], 16;
      cp.async.ca.shared.global [%r0+512], [%d0+512], 16;
      cp.async.wait_all;
      bar.sync 0;
      ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r1, %r3, %r2, %r4}, [%r0];
      ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r5, %r6}, [%r0+512];
      mov.b32 %r7, 0f3F800000;
      mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
          {%r8, %r9, %r10, %r11}, {%r1, %r2, %r3, %r4}, {%r5, %r6}, {%r7, %r7, %r7, %r7};
    """
    counts = launch(body + STORE_PRODUCT, core_matrices(torch.cat([left, right, right])), out)
    assert torch.equal(out, left.float() @ right.float().T + 1)
    assert counts["flops"] == 2 * 16 * 8 * 16


def wgmma(meanwhile=""):
    """Descriptors without a swizzle: 128 bytes to the other half of a row, and 256 to the next eight rows."""
    return f"""
      mad.wide.u32 %d0, %thread, 16, %a;
      mad.lo.u32 %r0, %thread, 16, %tile;
      cp.async.ca.shared.global [%r0], [%d0], 16;
      cp.async.ca.shared.global [%r0+2048], [%d0+2048], 16;
      cp.async.wait_all;
      fence.proxy.async.shared::cta;
      bar.sync 0;
      shr.u32 %r0, %tile, 4;
      cvt.u64.u32 %d1, %r0;
      or.b64 %d1, %d1, 0x1000080000;
      add.u64 %d2, %d1, 128;
      wgmma.fence.sync.aligned;
      wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {{%r8, %r9, %r10, %r11}}, %d1, %d2, 0, 1, -1, 0, 0;
      wgmma.commit_group.sync.aligned;
      {meanwhile}
      wgmma.wait_group.sync.aligned 0;
      {STORE_PRODUCT}
    """


def test_wgmma_multiplies_matrices_in_shared_memory():
    both, out = small_integers(128, 16), torch.zeros(64, 8)
    counts = launch(wgmma(), core_matrices(both), out, threads=128)
    assert torch.equal(out, -both[:64].float() @ both[64:72].float().T)
    assert counts["flops"] == 2 * 64 * 8 * 16


def test_shared_memory_must_not_change_under_a_wgmma():
    with pytest.raises(RuntimeError, match="under a wgmma"):
        launch(wgmma("st.shared.b32 [%slot], %thread;"), small_integers(2048), torch.zeros(64, 8), threads=128)


def with_budgets(producer, consumer):
    """ptxas gives each of 384 threads 168 registers. One warpgroup then lowers its budget, and two raise theirs."""
    a = words(384)
    body = f"""
      setp.lt.u32 %p, %thread, 256;
      @%p bra consume;
      setmaxnreg.dec.sync.aligned.u32 {producer};
      ret;
    consume:
      setmaxnreg.inc.sync.aligned.u32 {consumer};
      st.global.b32 [%mine], 7;
    """
    launch(body, a, threads=384, directives=".maxntid 384, 1, 1\n.minnctapersm 1")
    return a


@pytest.mark.parametrize("budgets", [(24, 240), (40, 232)])
def test_warps_may_take_the_registers_that_others_give_up(budgets):
    assert (with_budgets(*budgets)[:256] == 7).all()


@pytest.mark.parametrize("budgets", [(24, 248), (32, 240)])
def test_taking_more_registers_than_were_given_up_is_a_deadlock(budgets):
    with pytest.raises(RuntimeError, match=r"(?s)deadlock.*setmaxnreg\.inc"):
        with_budgets(*budgets)


WAIT, LOAD, STORE = "griddepcontrol.wait;", "ld.global.b32 %r0, [%mine];", "st.global.b32 [%mine], 7;"


@pytest.mark.parametrize(
    ("body", "shape", "message"),
    [
        ("ld.global.b32 %r0, [%mine+4];", {}, "global access is out of bounds"),
        ("ld.global.v2.b32 {%r0, %r1}, [%a+4];", {}, "global access is misaligned"),
        ("st.shared.b32 [%slot+4], 0;", {"shared": 128}, "shared access is out of bounds"),
        ("st.shared.b32 [%slot+2], 0;", {}, "shared access is misaligned"),
        ("", {"shared": 2**18}, "more shared memory than the chip has"),
        ("", {"blocks": 0}, "the grid is empty"),
        ("bar.sync 1, 64;", {}, "deadlock"),
        ("mbarrier.arrive.shared::cta.b64 _, [%tile];", {}, "not initialized"),
        ("mbarrier.init.shared::cta.b64 [%tile], 1; mbarrier.arrive.shared::cta.b64 _, [%tile], 2;", {}, "too many"),
        ("add.u32 %r0, %block, 50; st.global.b32 [%mine], %r0;", {"blocks": 2}, "another block"),
        (STORE + WAIT, {"overlaps": True}, "writes before griddepcontrol.wait"),
        ([WAIT + STORE, LOAD + WAIT], {"overlaps": True}, "previous launch's output"),
        (LOAD, {"overlaps": True}, "never executes griddepcontrol.wait"),
        ("atom.global.add.u32 %r0, [%a], 1;", {}, "not simulated: atom"),
        ("vote.sync.ballot.b32 %r0, %p, -1;", {}, "not simulated: vote"),
        ("add.f64 %d0, %d1, %d2;", {}, "not simulated: add.f64"),
        ("mov.u32 %r0, %clock;", {}, "not simulated: %clock"),
    ],
)
def test_a_fault_is_named(body, shape, message):
    with pytest.raises(RuntimeError, match=message):
        launch(body, words(), **shape)


def test_an_overlapping_launch_may_read_what_the_previous_one_left_alone():
    a = words()
    launch([WAIT, LOAD + WAIT + STORE], a, overlaps=True)
    assert (a == 7).all()


@pytest.mark.parametrize(("stride", "passes"), [(0, 1), (4, 1), (8, 2), (128, 32), (132, 1)])
def test_a_bank_conflict_counts_as_another_pass(stride, passes):
    counts = launch(f"mad.lo.u32 %r0, %thread, {stride}, %tile; ld.shared.b32 %r1, [%r0];", words())
    assert counts["shared_bytes"] == 128 * passes


@pytest.mark.parametrize(("stride", "sectors"), [(4, 4), (8, 8), (64, 32)])
def test_l2_counts_each_read_of_a_sector_and_dram_only_the_first(stride, sectors):
    counts = launch(f"mad.wide.u32 %d0, %thread, {stride}, %a; ld.global.b32 %r0, [%d0];", words(512), blocks=3)
    assert (counts["l2_bytes"], counts["dram_bytes"]) == (3 * 32 * sectors, 32 * sectors)
    assert counts["instructions"] == 3 * 10  # the frame has eight


def test_counts_do_not_depend_on_where_the_host_allocates():
    memory = words(64).untyped_storage()
    placed = [torch.empty(0, dtype=torch.int32).set_(memory[start : start + 128]) for start in (0, 64)]
    assert launch(LOAD, placed[0]) == launch(LOAD, placed[1])


def test_the_seed_decides_the_order_of_warps():
    def last_warp(seed):
        simulated_gpu().machine.seed(seed)
        launch("st.global.b32 [%a], %thread;", a := words(), threads=1024)
        return int(a[0])

    first, again = ([last_warp(seed) for seed in range(4)] for _ in range(2))
    assert first == again and len(set(first)) > 1
