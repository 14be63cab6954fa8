// hiercoll's GPU kernels. scripts/build-ptx turns them into kernels.ptx, and the
// stand-in for libcuda compiles them for the CPU.
//
// No kernel waits for anything: without MPS, the kernels of two processes on one
// GPU take turns, so one that waited for the other would stall both.
#include <cuda_fp16.h>
#include <stdint.h>
#include <string.h>

#ifndef ACCESS // the stand-in checks and translates each address here
#define ACCESS(Type, address) (*(Type *)__cvta_global_to_generic(address))
#endif

// These structs have twins in Go.

constexpr int maxBuffers = 32;

struct Combination {
  uint64_t srcs[maxBuffers], dsts[maxBuffers];
  uint64_t srcStrides[maxBuffers], dstStrides[maxBuffers]; // the bytes from one row to the next
  // Of a row's count elements, those from head on lie in groups that are aligned to 16 bytes in every buffer.
  uint64_t count, head, groups;
  uint64_t verdict; // the address of a word; unless that is 0, the kernel does nothing
  uint32_t numSrcs, numDsts, op, divisor;
};

struct Packing {
  uint64_t packed, spread;
  uint64_t starts;        // the address of each block's start, in strides; if 0, block i starts at i
  uint64_t stride;        // in bytes
  uint64_t units, length; // in all, and in one block
  uint64_t unpack;
};

// A verdict is 0, or twice the first gate that the host has abandoned, plus 1 if that call must leave its output alone.
struct Ruling {
  uint64_t onHost, onDevice; // the addresses of the verdict, and of the copy that other kernels read
  uint64_t gate;
  uint64_t dst, bytes;
};

enum Op { Sum, Avg, Prod, Min, Max, And, Or, Xor }; // as in package kernel

#define INLINE __device__ __forceinline__

template <typename To, typename From> INLINE To bitsAs(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// A format says how an element is stored, and in what type it is folded. As on the
// CPU, every NaN is stored as the same quiet NaN.

template <typename T> struct Integer {
  using Stored = T;
  static INLINE T widen(T x) { return x; }
  static INLINE T narrow(T x) { return x; }
};

struct Float32 {
  using Stored = float;
  static INLINE float widen(float x) { return x; }
  static INLINE float narrow(float x) { return x != x ? bitsAs<float>(0x7FC00000u) : x; }
};

struct Float64 {
  using Stored = double;
  static INLINE double widen(double x) { return x; }
  static INLINE double narrow(double x) { return x != x ? bitsAs<double>(0x7FF8ull << 48) : x; }
};

struct Float16 {
  using Stored = uint16_t;
  static INLINE float widen(uint16_t x) { return __half2float(__ushort_as_half(x)); }
  static INLINE uint16_t narrow(float x) { return x != x ? 0x7E00 : __half_as_ushort(__float2half_rn(x)); }
};

struct BFloat16 {
  using Stored = uint16_t;
  static INLINE float widen(uint16_t x) { return bitsAs<float>(uint32_t(x) << 16); }
  static INLINE uint16_t narrow(float x) {
    uint32_t bits = bitsAs<uint32_t>(x);
    return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
};

template <typename T> constexpr bool isFloat = T(0.5) != 0;

// fold is Go's arithmetic: integers wrap, a NaN wins Min and Max, and -0 is less than 0.
template <Op op, typename T> INLINE T fold(T a, T b) {
  if constexpr (isFloat<T>) {
    if (op == Sum) return a + b;
    if (op == Prod) return a * b;
    bool less = a < b || (a == b && signbit(a));
    return a != a || (b == b && less == (op == Min)) ? a : b;
  } else {
    if (op == Sum) return T(uint64_t(a) + uint64_t(b));
    if (op == Prod) return T(uint64_t(a) * uint64_t(b));
    if (op == And) return a & b;
    if (op == Or) return a | b;
    if (op == Xor) return a ^ b;
    return (a < b) == (op == Min) ? a : b;
  }
}

template <typename T, int n> struct Group { T element[n]; };

// A group is one element, or whole words of 16 bytes.
template <typename T, int n> INLINE Group<T, n> load(uint64_t address) {
  if constexpr (n == 1) {
    return {ACCESS(T, address)};
  } else {
    Group<uint4, sizeof(T) * n / 16> words;
    for (uint4 &word : words.element) word = ACCESS(uint4, address), address += 16;
    return bitsAs<Group<T, n>>(words);
  }
}

template <typename T, int n> INLINE void store(uint64_t address, Group<T, n> group) {
  if constexpr (n == 1) {
    ACCESS(T, address) = group.element[0];
  } else {
    for (uint4 word : bitsAs<Group<uint4, sizeof(T) * n / 16>>(group).element) ACCESS(uint4, address) = word, address += 16;
  }
}

template <Op op, typename In, typename T, int n> INLINE void foldGroup(T (&total)[n], Group<typename In::Stored, n> next) {
  for (int i = 0; i < n; i++) total[i] = fold<op>(total[i], In::widen(next.element[i]));
}

// The grid has a row of blocks for each row of the buffers.
INLINE uint64_t srcRow(const Combination &c, uint32_t s) { return c.srcs[s] + blockIdx.y * c.srcStrides[s]; }
INLINE uint64_t dstRow(const Combination &c, uint32_t d) { return c.dsts[d] + blockIdx.y * c.dstStrides[d]; }

// combineGroup folds n elements of each source, from left to right, into every
// destination. It reads all before it writes any, so a source may be a destination.
template <typename In, typename Out, int n> INLINE void combineGroup(const Combination &c, uint64_t index) {
  using Src = typename In::Stored;
  using Dst = typename Out::Stored;
  using T = decltype(In::widen(0));
  T total[n];
  auto first = load<Src, n>(srcRow(c, 0) + index * sizeof(Src));
  for (int i = 0; i < n; i++) total[i] = In::widen(first.element[i]);
#pragma unroll 1
  for (uint32_t s = 1; s < c.numSrcs; s++) {
    auto next = load<Src, n>(srcRow(c, s) + index * sizeof(Src));
    if (c.op <= Avg) foldGroup<Sum, In>(total, next);
    else if (c.op == Prod) foldGroup<Prod, In>(total, next);
    else if (c.op == Min) foldGroup<Min, In>(total, next);
    else if (c.op == Max || isFloat<T>) foldGroup<Max, In>(total, next);
    else if (c.op == And) foldGroup<And, In>(total, next);
    else if (c.op == Or) foldGroup<Or, In>(total, next);
    else foldGroup<Xor, In>(total, next);
  }
  if (isFloat<T> && c.divisor > 1) {
    for (int i = 0; i < n; i++) total[i] /= T(c.divisor);
  }
  Group<Dst, n> result;
  for (int i = 0; i < n; i++) result.element[i] = Out::narrow(total[i]);
#pragma unroll 1
  for (uint32_t d = 0; d < c.numDsts; d++) store(dstRow(c, d) + index * sizeof(Dst), result);
}

// SHARE_OUT gives the numbers below end to the grid's threads in turn.
#define SHARE_OUT(i, end) \
  for (uint64_t i = uint64_t(blockIdx.x) * blockDim.x + threadIdx.x; i < (end); i += uint64_t(gridDim.x) * blockDim.x)

template <typename In, typename Out> INLINE void combine(const Combination &c) {
  constexpr size_t in = sizeof(typename In::Stored), out = sizeof(typename Out::Stored);
  constexpr int n = 16 / (in < out ? in : out);
  if (ACCESS(uint64_t, c.verdict)) return;
  SHARE_OUT(i, c.groups) combineGroup<In, Out, n>(c, c.head + i * n);
  SHARE_OUT(i, c.count - c.groups * n) combineGroup<In, Out, 1>(c, i < c.head ? i : i + c.groups * n);
}

// spread copies one source's bits to every destination.
template <typename T> INLINE void spreadOne(const Combination &c, uint64_t offset) {
  T value = ACCESS(T, srcRow(c, 0) + offset);
#pragma unroll 1
  for (uint32_t d = 0; d < c.numDsts; d++) ACCESS(T, dstRow(c, d) + offset) = value;
}

template <typename T> INLINE void spread(const Combination &c) {
  constexpr int n = 16 / sizeof(T);
  if (ACCESS(uint64_t, c.verdict)) return;
  SHARE_OUT(i, c.groups) spreadOne<uint4>(c, c.head * sizeof(T) + i * 16);
  SHARE_OUT(i, c.count - c.groups * n) spreadOne<T>(c, (i < c.head ? i : i + c.groups * n) * sizeof(T));
}

template <typename Unit> INLINE void pack(const Packing &p) {
  SHARE_OUT(i, p.units) {
    uint64_t block = i / p.length, start = p.starts ? ACCESS(uint64_t, p.starts + 8 * block) : block;
    uint64_t packed = p.packed + i * sizeof(Unit), spread = p.spread + start * p.stride + (i - block * p.length) * sizeof(Unit);
    Unit value = ACCESS(Unit, p.unpack ? packed : spread);
    ACCESS(Unit, p.unpack ? spread : packed) = value;
  }
}

// fetch copies the verdict on a gate to the GPU. If every thread read it from the host, a kernel would take 25 us longer.
INLINE void fetch(const Ruling &r) {
  uint64_t verdict = ACCESS(volatile uint64_t, r.onHost);
  ACCESS(uint64_t, r.onDevice) = r.gate >= verdict / 2 ? verdict : 0;
}

// poison sets all bits of an abandoned call's output, which is NaN in every float format. The gate is the call's first.
INLINE void poison(const Ruling &r) {
  uint64_t verdict = ACCESS(uint64_t, r.onDevice);
  if (verdict == 0 || verdict == 2 * r.gate + 1) return;
  SHARE_OUT(i, r.bytes) ACCESS(uint8_t, r.dst + i) = 0xFF;
}

#define KERNEL(name, Parameter, ...) \
  extern "C" __global__ void name(const Parameter parameter) { __VA_ARGS__(parameter); }

KERNEL(combine_int32_int32, Combination, combine<Integer<int32_t>, Integer<int32_t>>)
KERNEL(combine_int64_int64, Combination, combine<Integer<int64_t>, Integer<int64_t>>)
KERNEL(combine_float32_float32, Combination, combine<Float32, Float32>)
KERNEL(combine_float64_float64, Combination, combine<Float64, Float64>)
KERNEL(combine_float16_float16, Combination, combine<Float16, Float16>)
KERNEL(combine_float16_float32, Combination, combine<Float16, Float32>)
KERNEL(combine_float32_float16, Combination, combine<Float32, Float16>)
KERNEL(combine_bfloat16_bfloat16, Combination, combine<BFloat16, BFloat16>)
KERNEL(combine_bfloat16_float32, Combination, combine<BFloat16, Float32>)
KERNEL(combine_float32_bfloat16, Combination, combine<Float32, BFloat16>)

KERNEL(spread_1, Combination, spread<uint8_t>)
KERNEL(spread_2, Combination, spread<uint16_t>)
KERNEL(spread_4, Combination, spread<uint32_t>)
KERNEL(spread_8, Combination, spread<uint64_t>)

KERNEL(pack_1, Packing, pack<uint8_t>)
KERNEL(pack_2, Packing, pack<uint16_t>)
KERNEL(pack_4, Packing, pack<uint32_t>)
KERNEL(pack_8, Packing, pack<uint64_t>)
KERNEL(pack_16, Packing, pack<uint4>)

KERNEL(verdict_fetch, Ruling, fetch)
KERNEL(verdict_poison, Ruling, poison)
