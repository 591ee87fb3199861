// Hopper's instructions behind names. Shared memory is addressed by 32-bit offsets.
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

// ---- Launch order and threads

// Waits for the kernel before this one, and lets the one after it start up.
DEVICE void await_inputs() { asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory"); }
DEVICE void sync_threads(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
template <int COUNT>
DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
DEVICE void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
// Through a shuffle, so that the compiler knows it to be the same for the whole warp.
DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// ---- Shared memory

extern __shared__ __align__(1024) char dynamic_shared[];
DEVICE uint32_t shared_base() { return __cvta_generic_to_shared(dynamic_shared); }
template <class V>
DEVICE V& shared(uint32_t address) {
  return *static_cast<V*>(__cvta_shared_to_generic(address));
}
// Orders this thread's shared stores before reads by the tensor cores or the copy engine.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
// The 16-byte `chunk` of a `row` of 128 bytes under the 128-byte swizzle.
DEVICE uint32_t swizzled(int row, int chunk) { return row * 128 + ((chunk ^ row & 7) << 4); }

// Four 8x8 matrices, each lane naming one row. Plain, they are a 16x16 block of an A operand or accumulator.
template <bool TRANSPOSE = false>
DEVICE void load_matrices(uint32_t (&r)[4], uint32_t address) {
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
DEVICE void store_matrices(uint32_t address, const uint32_t (&r)[4]) {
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

// Copies `bytes` of 16 and zeroes the rest.
DEVICE void copy_async(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}
DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// ---- Barriers in shared memory

DEVICE void barrier_init(uint32_t barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count));
}
DEVICE void barrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
DEVICE void barrier_expect(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
DEVICE void barrier_wait(uint32_t barrier, int parity) {
  for (uint32_t done = 0; !done;) {
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                 : "=r"(done)
                 : "r"(barrier), "r"(parity)
                 : "memory");
  }
}

// ---- The tensor copy engine. Coordinates go innermost first.

#define TMA_LOAD(RANK, MODE) \
  "cp.async.bulk.tensor." RANK ".shared::cluster.global" MODE ".mbarrier::complete_tx::bytes "
#define TMA_STORE(RANK) "cp.async.bulk.tensor." RANK ".global.shared::cta.bulk_group "
DEVICE void tma_load(uint32_t to, const CUtensorMap& map, uint32_t barrier, int a, int b) {
  asm volatile(TMA_LOAD("2d", "") "[%0], [%1, {%3,%4}], [%2];" ::"r"(to), "l"(&map), "r"(barrier), "r"(a), "r"(b)
               : "memory");
}
DEVICE void tma_load(uint32_t to, const CUtensorMap& map, uint32_t barrier, int a, int b, int c) {
  asm volatile(TMA_LOAD("3d", "") "[%0], [%1, {%3,%4,%5}], [%2];" ::"r"(to), "l"(&map), "r"(barrier), "r"(a), "r"(b),
               "r"(c)
               : "memory");
}
DEVICE void tma_load(uint32_t to, const CUtensorMap& map, uint32_t barrier, int a, int b, int c, int d) {
  asm volatile(TMA_LOAD("4d", "") "[%0], [%1, {%3,%4,%5,%6}], [%2];" ::"r"(to), "l"(&map), "r"(barrier), "r"(a), "r"(b),
               "r"(c), "r"(d)
               : "memory");
}
// From a `tap_map`, for the pixels that start at the given one.
DEVICE void tma_load_tap(uint32_t to, const CUtensorMap& map, uint32_t barrier, int column, int row, int image,
                         int tap) {
  asm volatile(TMA_LOAD("4d", ".im2col") "[%0], [%1, {%3,%4,%5,%6}], [%2], {%7,%8};" ::"r"(to), "l"(&map), "r"(barrier),
               "r"(0), "r"(column - 1), "r"(row - 1), "r"(image), "h"(uint16_t(tap % 3)), "h"(uint16_t(tap / 3))
               : "memory");
}
DEVICE void tma_prefetch(const CUtensorMap& map, int a, int b, int c) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1,%2,%3}];" ::"l"(&map), "r"(a), "r"(b), "r"(c)
               : "memory");
}
DEVICE void tma_store(const CUtensorMap& map, uint32_t from, int a, int b) {
  asm volatile(TMA_STORE("2d") "[%0, {%2,%3}], [%1]; cp.async.bulk.commit_group;" ::"l"(&map), "r"(from), "r"(a), "r"(b)
               : "memory");
}
DEVICE void tma_store(const CUtensorMap& map, uint32_t from, int a, int b, int c, int d) {
  asm volatile(TMA_STORE("4d") "[%0, {%2,%3,%4,%5}], [%1]; cp.async.bulk.commit_group;" ::"l"(&map), "r"(from), "r"(a),
               "r"(b), "r"(c), "r"(d)
               : "memory");
}
#undef TMA_LOAD
#undef TMA_STORE
// Until this thread's stores have read their shared memory; and until they are complete.
DEVICE void await_store_reads() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
DEVICE void await_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// ---- Pairs of 16-bit values

template <class T>
DEVICE float2 unpack(uint32_t pair) {
  if constexpr (kIsBfloat16<T>)
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  else
    return __half22float2(reinterpret_cast<const __half2&>(pair));
}
// Rounds to nearest. The ReLU passes NaN on, and so do the maxima.
template <class T, bool RELU = false>
DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
#define PACK(HOW) asm("cvt.rn" HOW "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high))
  if constexpr (kIsBfloat16<T> && RELU)
    PACK(".relu.bf16");
  else if constexpr (kIsBfloat16<T>)
    PACK(".bf16");
  else if constexpr (RELU)
    PACK(".relu.f16");
  else
    PACK(".f16");
#undef PACK
  return pair;
}
DEVICE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
template <class T>
DEVICE uint32_t maximum_pair(uint32_t a, uint32_t b) {
  if constexpr (kIsBfloat16<T>)
    asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// ---- Warpgroup products, 64 x N x 16

// A matrix in shared memory with rows of ROW bytes: 128 or 64, swizzled, or 16, plain. `pitch` bytes lie
// between groups of eight rows, and `next` bytes between a row and its continuation.
template <int ROW = 128>
DEVICE uint64_t matrix(uint32_t address, uint32_t pitch = 8 * ROW, uint32_t next = 16) {
  constexpr uint64_t swizzle = ROW == 128 ? 1 : ROW == 64 ? 2 : 0;
  return (address & 0x3FFFF) >> 4 | uint64_t(next >> 4) << 16 | uint64_t(pitch >> 4) << 32 | swizzle << 62;
}
DEVICE uint64_t advance(uint64_t matrix, uint32_t bytes) { return matrix + (bytes >> 4); }

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Keeps the compiler from moving work on registers across the start or end of their products.
template <int N>
DEVICE void pin(float (&values)[N]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}
template <int N>
DEVICE void clear(float (&values)[N]) {
#pragma unroll
  for (float& value : values) value = 0;
  pin(values);
}
template <int N>
DEVICE void pin(uint32_t (&blocks)[N][4]) {
#pragma unroll
  for (auto& r : blocks) asm volatile("" : "+r"(r[0]), "+r"(r[1]), "+r"(r[2]), "+r"(r[3])::"memory");
}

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

// d += a * b^T, with `a` in registers. With ACROSS the rows of `b` run along the sum instead.
template <class T, bool ACROSS = false, int COUNT>
DEVICE void multiply(float (&d)[COUNT], const uint32_t (&a)[4], uint64_t b) {
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(ACROSS))
  if constexpr (COUNT == 32) {
    EITHER_TYPE("64", 32, "{%32,%33,%34,%35}, %36, 1, 1, 1, %37", OPERANDS);
  } else if constexpr (COUNT == 48) {
    EITHER_TYPE("96", 48, "{%48,%49,%50,%51}, %52, 1, 1, 1, %53", OPERANDS);
  } else {
    EITHER_TYPE("128", 64, "{%64,%65,%66,%67}, %68, 1, 1, 1, %69", OPERANDS);
  }
#undef OPERANDS
}
// The same with `a` in shared memory.
template <class T, int COUNT>
DEVICE void multiply(float (&d)[COUNT], uint64_t a, uint64_t b) {
  if constexpr (COUNT == 32) {
    EITHER_TYPE("64", 32, "%32, %33, 1, 1, 1, 0, 0", "l"(a), "l"(b));
  } else {
    EITHER_TYPE("128", 64, "%64, %65, 1, 1, 1, 0, 0", "l"(a), "l"(b));
  }
}

}  // namespace bbkernels
