//go:build cgo && system

package main

/*
#cgo CFLAGS: -O3 -march=native
#include <stdint.h>

// The loops that one would write, with the library's meaning: NaN wins a Min or Max.
#define LOOP(name, T, result) static void name(void *dst, void *src, long n) { \
	T *restrict d = dst, *restrict s = src; \
	for (long i = 0; i < n; i++) { T a = d[i], b = s[i]; d[i] = result; } }
#define LOOPS(T) LOOP(sum_##T, T, a + b) LOOP(min_##T, T, a < b || a != a ? a : b) LOOP(max_##T, T, a > b || a != a ? a : b)
LOOPS(float) LOOPS(double) LOOPS(int32_t) LOOPS(int64_t)

typedef union { uint32_t bits; float value; } word;
static inline uint16_t add_bfloat16(uint16_t a, uint16_t b) {
	word sum = {.value = ((word){(uint32_t)a << 16}).value + ((word){(uint32_t)b << 16}).value};
	return sum.value != sum.value ? 0x7FC0 : (sum.bits + 0x7FFF + (sum.bits >> 16 & 1)) >> 16;
}
LOOP(sum_bfloat16, uint16_t, add_bfloat16(a, b))
LOOP(sum_float16, _Float16, a + b)

static void loop(int which, void *dst, void *src, long n, long repeats) {
	void (*volatile loops[])(void *, void *, long) = {
		sum_float, min_float, max_float, sum_double, min_double, max_double,
		sum_int32_t, min_int32_t, max_int32_t, sum_int64_t, min_int64_t, max_int64_t, sum_bfloat16, sum_float16,
	};
	while (repeats--) loops[which](dst, src, n);
}
*/
import "C"

import "unsafe"

// gccLoop runs the which-th loop of variants so many times.
func gccLoop(which int, dst, src []byte, count, repeats int) {
	C.loop(C.int(which), unsafe.Pointer(&dst[0]), unsafe.Pointer(&src[0]), C.long(count), C.long(repeats))
}
