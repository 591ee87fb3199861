// All inline PTX, behind functions named after the instructions. Shared memory is addressed by 32-bit offsets.
#pragma once

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#define DEVICE __device__ __forceinline__

namespace bbkernels {

template <class T>
constexpr bool kIsBfloat16 = std::is_same_v<T, __nv_bfloat16>;

constexpr bool kTranspose = true;  // for ldmatrix, stmatrix and wgmma

// ---- Launch order, named barriers and register budgets

// Waits until the previous kernel has finished, and lets the next one start up.
DEVICE void griddep_wait_and_launch_dependents() {
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

// __syncthreads for only `threads` threads. Barrier 0 is __syncthreads's own.
DEVICE void named_barrier_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Raise or lower the registers of each thread of this warpgroup. Raising waits for others to give theirs up.
template <int REGISTERS>
DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS>
DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// ---- Shared memory

// Orders this thread's shared stores before accesses by wgmma or TMA.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Load or store four 8x8 matrices, a fragment of a 16x16 block. Each lane gives the address of one 16-byte row.
template <bool TRANSPOSE = false>
DEVICE void ldmatrix(uint32_t (&r)[4], uint32_t address) {
#define LOAD(HOW)                                                                     \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" HOW ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                       \
               : "r"(address)                                                         \
               : "memory")
  if constexpr (TRANSPOSE)
    LOAD(".trans");
  else
    LOAD("");
#undef LOAD
}
template <bool TRANSPOSE = false>
DEVICE void stmatrix(uint32_t address, const uint32_t (&r)[4]) {
#define STORE(HOW)                                                                                            \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" HOW ".shared.b16 [%4], {%0,%1,%2,%3};" ::"r"(r[0]), "r"(r[1]), \
               "r"(r[2]), "r"(r[3]), "r"(address)                                                             \
               : "memory")
  if constexpr (TRANSPOSE)
    STORE(".trans");
  else
    STORE("");
#undef STORE
}

// Fills 16 bytes of shared memory: the first `bytes` from global memory, and the rest with zeros.
DEVICE void cp_async(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}
DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// ---- mbarriers. A phase completes after `count` arrivals, once every expected byte has landed.

DEVICE void mbarrier_init(uint32_t barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count));
}
DEVICE void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
// Arrives, and adds `bytes` to what TMA must deliver in this phase.
DEVICE void mbarrier_arrive_expect_tx(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
// Waits until the phase of this parity, 0 or 1, has completed.
DEVICE void mbarrier_wait(uint32_t barrier, int phase) {
  uint32_t done = 0;
  while (!done) {
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                 : "=r"(done)
                 : "r"(barrier), "r"(phase)
                 : "memory");
  }
}

// ---- TMA. Each call moves one box of a tensor map, at coordinates c0, c1, ... that go innermost first.

#define TMA_LOAD(RANK, MODE) \
  "cp.async.bulk.tensor." RANK ".shared::cluster.global" MODE ".mbarrier::complete_tx::bytes "
#define TMA_STORE(RANK) "cp.async.bulk.tensor." RANK ".global.shared::cta.bulk_group "

// A load counts its bytes on `barrier`.
DEVICE void tma_load(uint32_t to, const CUtensorMap& map, uint32_t barrier, int c0, int c1) {
  asm volatile(TMA_LOAD("2d", "") "[%0], [%1, {%3,%4}], [%2];"
               :
               : "r"(to), "l"(&map), "r"(barrier), "r"(c0), "r"(c1)
               : "memory");
}
DEVICE void tma_load(uint32_t to, const CUtensorMap& map, uint32_t barrier, int c0, int c1, int c2) {
  asm volatile(TMA_LOAD("3d", "") "[%0], [%1, {%3,%4,%5}], [%2];"
               :
               : "r"(to), "l"(&map), "r"(barrier), "r"(c0), "r"(c1), "r"(c2)
               : "memory");
}
DEVICE void tma_load(uint32_t to, const CUtensorMap& map, uint32_t barrier, int c0, int c1, int c2, int c3) {
  asm volatile(TMA_LOAD("4d", "") "[%0], [%1, {%3,%4,%5,%6}], [%2];"
               :
               : "r"(to), "l"(&map), "r"(barrier), "r"(c0), "r"(c1), "r"(c2), "r"(c3)
               : "memory");
}

// From an `im2col_map`: what `tap`, 0 to 8, of a padded 3x3 filter sees from the pixels that start at the given one.
DEVICE void tma_load_im2col(uint32_t to, const CUtensorMap& map, uint32_t barrier, int column, int row, int image,
                            int tap) {
  const int left = column - 1;
  const int top = row - 1;
  const uint16_t tap_column = tap % 3;
  const uint16_t tap_row = tap / 3;
  asm volatile(TMA_LOAD("4d", ".im2col") "[%0], [%1, {%3,%4,%5,%6}], [%2], {%7,%8};"
               :
               : "r"(to), "l"(&map), "r"(barrier), "r"(0), "r"(left), "r"(top), "r"(image), "h"(tap_column),
                 "h"(tap_row)
               : "memory");
}

DEVICE void tma_prefetch_l2(const CUtensorMap& map, int c0, int c1, int c2) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1,%2,%3}];"
               :
               : "l"(&map), "r"(c0), "r"(c1), "r"(c2)
               : "memory");
}

// A store commits a bulk group of its own.
DEVICE void tma_store(const CUtensorMap& map, uint32_t from, int c0, int c1) {
  asm volatile(TMA_STORE("2d") "[%0, {%2,%3}], [%1]; cp.async.bulk.commit_group;"
               :
               : "l"(&map), "r"(from), "r"(c0), "r"(c1)
               : "memory");
}
DEVICE void tma_store(const CUtensorMap& map, uint32_t from, int c0, int c1, int c2, int c3) {
  asm volatile(TMA_STORE("4d") "[%0, {%2,%3,%4,%5}], [%1]; cp.async.bulk.commit_group;"
               :
               : "l"(&map), "r"(from), "r"(c0), "r"(c1), "r"(c2), "r"(c3)
               : "memory");
}

#undef TMA_LOAD
#undef TMA_STORE

// Waits until this thread's stores have read their shared memory, which may then be reused.
DEVICE void tma_store_wait_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
// Waits until they are complete.
DEVICE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// ---- Pairs of 16-bit values in one register, the first in the low half

template <class T>
DEVICE float2 unpack(uint32_t pair) {
  if constexpr (kIsBfloat16<T>)
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  else
    return __half22float2(reinterpret_cast<const __half2&>(pair));
}

#define CVT(HOW) asm("cvt.rn" HOW "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high))
// Rounds to nearest.
template <class T>
DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (kIsBfloat16<T>)
    CVT(".bf16");
  else
    CVT(".f16");
  return pair;
}
// The same after a ReLU that passes NaN on.
template <class T>
DEVICE uint32_t pack_relu(float low, float high) {
  uint32_t pair;
  if constexpr (kIsBfloat16<T>)
    CVT(".relu.bf16");
  else
    CVT(".relu.f16");
  return pair;
}
#undef CVT

// Maxima that pass NaN on, as PyTorch's do and fmaxf does not.
DEVICE float max_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
template <class T>
DEVICE uint32_t max_nan_pair(uint32_t a, uint32_t b) {
  if constexpr (kIsBfloat16<T>)
    asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// ---- wgmma, 64 x N x 16. The order of use is fence, wgmma ..., commit, wait.

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Waits until at most PENDING committed groups are unfinished.
template <int PENDING>
DEVICE void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving work on these registers across a wgmma's fence or wait. It emits no instruction.
template <int N>
DEVICE void fence_operand(float (&accumulator)[N]) {
#pragma unroll
  for (float& value : accumulator) asm volatile("" : "+f"(value)::"memory");
}
template <int N>
DEVICE void fence_operand(uint32_t (&fragments)[N][4]) {
#pragma unroll
  for (auto& r : fragments) asm volatile("" : "+r"(r[0]), "+r"(r[1]), "+r"(r[2]), "+r"(r[3])::"memory");
}

// An accumulator of COUNT floats is the asm operands F<COUNT>, which the instruction names as D<COUNT>.
#define F4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define F16(i) F4(i), F4(i + 4), F4(i + 8), F4(i + 12)
#define F32 F16(0), F16(16)
#define F48 F32, F16(32)
#define F64 F48, F16(48)
#define D32                                                                                                            \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30," \
  "%31"
#define D48 D32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define D64 D48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA(N, TYPE, D, REST) "wgmma.mma_async.sync.aligned.m64n" N "k16.f32." TYPE "." TYPE " {" D "}, " REST ";"
#define EITHER_TYPE(N, COUNT, REST, ...)                                     \
  if constexpr (kIsBfloat16<T>)                                              \
    asm volatile(WGMMA(N, "bf16", D##COUNT, REST) : F##COUNT : __VA_ARGS__); \
  else                                                                       \
    asm volatile(WGMMA(N, "f16", D##COUNT, REST) : F##COUNT : __VA_ARGS__)

// d += a * b^T, where `a` is a fragment, `b` is the descriptor of an [N, 16] tile, and N is 2 * COUNT. With
// TRANSPOSE_B the tile is [16, N]. After `b` the instruction takes the scales of d, a and b, then the transposes.
template <class T, bool TRANSPOSE_B = false, int COUNT>
DEVICE void wgmma(float (&d)[COUNT], const uint32_t (&a)[4], uint64_t b) {
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(TRANSPOSE_B))
  if constexpr (COUNT == 32) {
    EITHER_TYPE("64", 32, "{%32,%33,%34,%35}, %36, 1, 1, 1, %37", OPERANDS);
  } else if constexpr (COUNT == 48) {
    EITHER_TYPE("96", 48, "{%48,%49,%50,%51}, %52, 1, 1, 1, %53", OPERANDS);
  } else {
    static_assert(COUNT == 64, "add the instruction for this N");
    EITHER_TYPE("128", 64, "{%64,%65,%66,%67}, %68, 1, 1, 1, %69", OPERANDS);
  }
#undef OPERANDS
}

// The same, where `a` is the descriptor of a [64, 16] tile.
template <class T, int COUNT>
DEVICE void wgmma(float (&d)[COUNT], uint64_t a, uint64_t b) {
  if constexpr (COUNT == 32) {
    EITHER_TYPE("64", 32, "%32, %33, 1, 1, 1, 0, 0", "l"(a), "l"(b));
  } else {
    static_assert(COUNT == 64, "add the instruction for this N");
    EITHER_TYPE("128", 64, "%64, %65, 1, 1, 1, 0, 0", "l"(a), "l"(b));
  }
}

#undef F4
#undef F16
#undef F32
#undef F48
#undef F64
#undef D32
#undef D48
#undef D64
#undef WGMMA
#undef EITHER_TYPE

}  // namespace bbkernels
