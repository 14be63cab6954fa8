package main

import (
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const avx2Lanes = 8

// packInt8 reads each block twice: for its largest magnitude, and then for its codes.
func (k *x86Kernel) packInt8() {
	k.Function(k.set.name + "PackInt8")
	k.SignatureExpr("func" + packSignature)
	packed := k.Load(k.Param("packed").Base(), k.GP64())
	values, end := k.byteRange("values")
	seed := k.Load(k.Param("seed"), k.GP32())

	// Narrowing works within each half of a register, and order undoes that.
	order, laneSeeds := k.lanesOf(0x07030602_05010400), k.lanesOf(0x07060504_03020100)
	k.VPMULLD(k.broadcast(twice(ditherStride)), laneSeeds, laneSeeds)
	stride := k.broadcast(twice(strides(avx2Lanes)))
	magnitude, carry := k.broadcast(twice(signBit-1)), k.broadcast(twice(exponentOne))
	var multipliers []reg.VecVirtual
	for _, round := range mixRounds {
		multipliers = append(multipliers, k.broadcast(twice(round.multiplier)))
	}

	k.Label("block")
	largest := k.largestFinite(values, magnitude, carry)
	inverse := k.storeScale(largest, packed)
	seeds, first := k.vector(), k.GP32()
	k.VMOVD(largest, first)
	k.IMUL3L(operand.I32(mixFirst-1<<32), first, first)
	k.ADDL(seed, first)
	k.VMOVD(first, seeds.AsX())
	k.VPBROADCASTD(seeds.AsX(), seeds)
	k.VPADDD(laneSeeds, seeds, seeds)

	// An infinity or NaN converts to the least int32, which saturates to nanCode.
	codes := func(element int) reg.VecVirtual {
		x, hash, shifted := k.vector(), k.vector(), k.vector()
		k.VMOVUPS(operand.Mem{Base: values, Disp: 4 * element}, x)
		k.VPXOR(seeds, x, hash)
		k.VPADDD(stride, seeds, seeds)
		for i, round := range mixRounds {
			k.VPSRLD(operand.U8(round.shift), hash, shifted)
			k.VPXOR(shifted, hash, hash)
			k.VPMULLD(multipliers[i], hash, hash)
		}
		k.VPSRLD(operand.U8(32-ditherBits), hash, hash)
		k.VMULPS(inverse, x, x)
		k.VCVTPS2DQ(x, x)
		k.VPADDD(hash, x, x)
		k.VPSRAD(operand.U8(ditherBits), x, x)
		return x
	}
	words := func(element int) reg.VecVirtual {
		low, high := codes(element), codes(element+avx2Lanes)
		k.VPACKSSDW(high, low, low)
		return low
	}
	for i := 0; i < int8Block; i += 4 * avx2Lanes {
		low, high := words(i), words(i+2*avx2Lanes)
		k.VPACKSSWB(high, low, low)
		k.VPERMD(low, order, low)
		k.VMOVDQU(low, operand.Mem{Base: packed, Disp: scaleBytes + i})
	}
	k.ADDL(operand.U32(strides(int8Block)), seed)
	k.nextBlock("block", packed, values, end)
}

// largestFinite returns a block's largest finite magnitude, or the floor, in the first lane.
func (k *x86Kernel) largestFinite(values reg.Register, magnitude, carry reg.VecVirtual) reg.Register {
	acc, x := k.broadcast(twice(floorBits+exponentOne)), k.vector()
	for i := 0; i < int8Block; i += avx2Lanes {
		k.VPAND(operand.Mem{Base: values, Disp: 4 * i}, magnitude, x)
		k.VPADDD(carry, x, x)
		k.VPMAXSD(x, acc, acc)
	}
	largest, other := acc.AsX(), x.AsX()
	k.VEXTRACTI128(operand.U8(1), acc, other)
	k.VPMAXSD(other, largest, largest)
	for _, lanes := range []operand.U8{0b11_10, 0b01} {
		k.VPSHUFD(lanes, largest, other)
		k.VPMAXSD(other, largest, largest)
	}
	k.VPSUBD(carry.AsX(), largest, largest)
	return largest
}

// storeScale writes a block's scale, and returns the inverse in every lane.
func (k *x86Kernel) storeScale(largest, packed reg.Register) reg.VecVirtual {
	scale, inverse := k.XMM(), k.vector()
	k.VMULSS(k.firstLane(scaleFactorBits), largest, scale)
	k.VMINSS(k.firstLane(maxScaleBits), scale, scale)
	k.VMOVSS(scale, operand.Mem{Base: packed})
	k.VDIVSS(scale, k.firstLane(fixedOneBits), scale)
	k.VBROADCASTSS(scale, inverse)
	return inverse
}

func (k *x86Kernel) unpackInt8() {
	k.Function(k.set.name + "UnpackInt8")
	k.SignatureExpr("func" + unpackSignature)
	values, end := k.byteRange("values")
	addends, packed := k.Load(k.Param("addends").Base(), k.GP64()), k.Load(k.Param("packed").Base(), k.GP64())
	k.loadConstants()
	marker := k.broadcast(twice(nanCode))
	k.TESTQ(addends, addends)
	k.JNE(operand.LabelRef("add"))
	for _, loop := range []string{"set", "add"} {
		k.Label(loop)
		scale := k.vector()
		k.VBROADCASTSS(operand.Mem{Base: packed}, scale)
		for i := 0; i < int8Block; i += avx2Lanes {
			x, isMarker := k.vector(), k.vector()
			k.VPMOVSXBD(operand.Mem{Base: packed, Disp: scaleBytes + i}, x)
			k.VPCMPEQD(marker, x, isMarker)
			k.VCVTDQ2PS(x, x)
			k.VMULPS(scale, x, x)
			k.VORPS(isMarker, x, x) // all ones is a NaN
			if loop == "add" {
				k.VADDPS(operand.Mem{Base: addends, Disp: 4 * i}, x, x)
			}
			k.VMOVUPS(k.finish(x), operand.Mem{Base: values, Disp: 4 * i})
		}
		if loop == "add" {
			k.ADDQ(operand.U32(4*int8Block), addends)
		}
		k.nextBlock(loop, packed, values, end)
	}
}

// nextBlock goes back to a label for another block, or returns.
func (k *x86Kernel) nextBlock(label string, packed, values, end reg.Register) {
	k.ADDQ(operand.U32(scaleBytes+int8Block), packed)
	k.ADDQ(operand.U32(4*int8Block), values)
	k.CMPQ(values, end)
	k.JB(operand.LabelRef(label))
	k.VZEROUPPER()
	k.RET()
}

func (k *x86Kernel) byteRange(param string) (first, end reg.Register) {
	first = k.Load(k.Param(param).Base(), k.GP64())
	end = k.Load(k.Param(param).Len(), k.GP64())
	k.ADDQ(first, end)
	return first, end
}

// lanesOf gives each lane one of eight bytes.
func (k *x86Kernel) lanesOf(bytes uint64) reg.VecVirtual {
	x := k.broadcast(bytes)
	k.VPMOVZXBD(x.AsX(), x)
	return x
}

func (k *x86Kernel) firstLane(bits uint32) reg.VecVirtual {
	word, x := k.GP32(), k.XMM()
	k.MOVL(operand.U32(bits), word)
	k.VMOVD(word, x)
	return x
}
