package main

import (
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// These are the products that AVX2 has no instruction for. Each leaves its result in acc, and overwrites x.

// multiplyComplex makes (a, b) times (c, d) as (ac, ad) ∓ (bd, bc). It fuses nothing, as the pure-Go kernel does not.
func (k *x86Kernel) multiplyComplex(acc, x reg.VecVirtual) {
	imaginary, multiply := k.vector(), byWidth(k, k.VMULPS, k.VMULPD)
	permute := byWidth(k, k.VPERMILPS, k.VPERMILPD)
	evens, odds, swapped := byWidth[operand.U8](k, 0b10100000, 0b0000), byWidth[operand.U8](k, 0b11110101, 0b1111), byWidth[operand.U8](k, 0b10110001, 0b0101)
	permute(odds, acc, imaginary)
	permute(evens, acc, acc)
	multiply(x, acc, acc)
	permute(swapped, x, x)
	multiply(x, imaginary, imaginary)
	byWidth(k, k.VADDSUBPS, k.VADDSUBPD)(imaginary, acc, acc)
}

// multiplyBytes takes the low and the high byte of each 16-bit word apart.
func (k *x86Kernel) multiplyBytes(acc, x reg.VecVirtual) {
	high := k.vector()
	k.VPSRLW(operand.U8(8), acc, high)
	k.VPMULLW(x, acc, acc)
	k.VPAND(k.lowBytes, acc, acc)
	k.VPANDN(x, k.lowBytes, x)
	k.VPMULLW(x, high, high)
	k.VPOR(high, acc, acc)
}

// multiplyQuadwords adds up the products of their 32-bit halves. That of the two high halves overflows whole.
func (k *x86Kernel) multiplyQuadwords(acc, x reg.VecVirtual) {
	cross := k.vector()
	k.VPSRLQ(operand.U8(32), acc, cross)
	k.VPMULUDQ(x, cross, cross)
	low := k.vector()
	k.VPMULUDQ(x, acc, low)
	k.VPSRLQ(operand.U8(32), x, x)
	k.VPMULUDQ(x, acc, acc)
	k.VPADDQ(cross, acc, acc)
	k.VPSLLQ(operand.U8(32), acc, acc)
	k.VPADDQ(low, acc, acc)
}
