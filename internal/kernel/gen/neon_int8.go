package main

import "fmt"

const (
	neonLanes = 4
	// neonStep values make one register of codes.
	neonStep = 4 * neonLanes
)

// Vector registers of the int8 kernels, besides firstAcc, firstInput, temporary and nanValue.
const (
	magnitudeMask = 8 + iota
	carryValue
	floorValue
	infinityValue
	markerValue
	laneSeeds
	strideValue
	_
	_ // temporary
	_
	scaleFactorValue
	maxScaleValue
	fixedOneValue
	largestValue
	scaleValue
	inverseValue
	seedValues
	firstMultiplier // and the next
)

// packInt8 keeps a cursor over packed in R0, one over values in R1, the values'
// end in R2, the seed in R3, the first pass's cursor in R4 and the block's end in R5.
func (k neonKernel) packInt8() {
	fmt.Fprintf(k.text, "\nTEXT ·%sPackInt8(SB), NOSPLIT, $0-52\n", neon.name)
	k.line("MOVD packed_base+0(FP), R0")
	k.line("MOVD values_base+24(FP), R1")
	k.line("MOVD values_len+32(FP), R2")
	k.line("MOVWU seed+48(FP), R3")
	k.line("ADD R1, R2")
	k.fill(magnitudeMask, signBit-1)
	k.fill(carryValue, exponentOne)
	k.fill(floorValue, floorBits+exponentOne)
	k.fill(infinityValue, infinityBits)
	k.fill(markerValue, signBit) // it saturates to nanCode
	k.fill(strideValue, strides(neonLanes))
	k.fill(scaleFactorValue, scaleFactorBits)
	k.fill(maxScaleValue, maxScaleBits)
	k.fill(fixedOneValue, fixedOneBits)
	for i, round := range mixRounds {
		k.fill(firstMultiplier+i, round.multiplier)
	}
	for lane := range neonLanes {
		k.line("MOVD $%#x, R7", strides(lane))
		k.line("VMOV R7, V%d.S[%d]", laneSeeds, lane)
	}

	k.label("block")
	k.line("ADD $%d, R1, R5", 4*int8Block)
	k.largestFinite()
	k.sized("FMUL", scaleValue, largestValue, scaleFactorValue)
	k.sized("FMIN", scaleValue, scaleValue, maxScaleValue)
	k.line("FMOVS.P F%d, %d(R0)", scaleValue, scaleBytes)
	k.line("FDIVS F%d, F%d, F%d", scaleValue, fixedOneValue, inverseValue)
	k.line("VDUP V%d.S[0], V%[1]d.S4", inverseValue)
	k.line("VDUP R3, V%d.S4", seedValues)
	k.sized("ADD", seedValues, seedValues, laneSeeds)
	k.sized("MLA", seedValues, largestValue, firstMultiplier)

	k.label("codes")
	k.line("VLD1.P %d(R1), %s", 4*neonStep, registerList(f32, firstInput, 4))
	for i := range 4 {
		k.ditheredWords(firstAcc+i/2, firstInput+i, []string{"ADDHN", "ADDHN2"}[i%2])
	}
	k.word("SQXTN", 0, firstAcc, firstAcc, 0)
	k.word("SQXTN2", 0, firstAcc, firstAcc+1, 0)
	k.line("VST1.P %s, %d(R0)", registerList(i8, firstAcc, 1), neonStep)
	k.line("CMP R5, R1")
	k.line("BLO codes")
	k.line("MOVD $%#x, R7", strides(int8Block))
	k.line("ADDW R7, R3")
	k.line("CMP R2, R1")
	k.line("BLO block")
	k.line("RET")
}

// largestFinite puts a block's largest finite magnitude, or the floor, in every lane of largestValue.
func (k neonKernel) largestFinite() {
	k.line("MOVD R1, R4")
	k.word("ORR", 0, largestValue, floorValue, floorValue)
	k.label("largest")
	k.line("VLD1.P %d(R4), %s", 4*neonStep, registerList(f32, firstInput, 4))
	for x := firstInput; x < firstInput+4; x++ {
		k.word("AND", 0, x, x, magnitudeMask)
		k.sized("ADD", x, x, carryValue)
	}
	k.sized("SMAX", firstInput, firstInput, firstInput+1)
	k.sized("SMAX", firstInput+2, firstInput+2, firstInput+3)
	k.sized("SMAX", firstInput, firstInput, firstInput+2)
	k.sized("SMAX", largestValue, largestValue, firstInput)
	k.line("CMP R5, R4")
	k.line("BLO largest")
	k.sized("SMAXV", largestValue, largestValue, 0)
	k.line("VDUP V%d.S[0], V%[1]d.S4", largestValue)
	k.line("VSUB V%d.S4, V%d.S4, V%[2]d.S4", carryValue, largestValue)
}

// ditheredWords puts the codes of x, as 16-bit words, in the half of words that addHigh writes.
func (k neonKernel) ditheredWords(words, x int, addHigh string) {
	const hash, other = temporary, temporary + 1
	k.word("EOR", 0, hash, x, seedValues)
	k.sized("ADD", seedValues, seedValues, strideValue)
	for i, round := range mixRounds {
		k.line("VUSHR $%d, V%d.S4, V%d.S4", round.shift, hash, other)
		k.word("EOR", 0, hash, hash, other)
		k.sized("MUL", hash, hash, firstMultiplier+i)
	}
	k.line("VUSHR $%d, V%d.S4, V%[2]d.S4", 32-ditherBits, hash)
	k.sized("FACGT", other, infinityValue, x)
	k.sized("FMUL", x, x, inverseValue)
	k.sized("FCVTNS", x, x, 0)
	k.word("BIF", 0, x, markerValue, other) // unlike x86, NEON converts NaN to zero
	k.word(addHigh, 0, words, x, hash)
}

// unpackInt8 uses R0, R1, R2 and R5 as packInt8 does, and keeps a cursor over the addends in R3.
func (k neonKernel) unpackInt8() {
	fmt.Fprintf(k.text, "\nTEXT ·%sUnpackInt8(SB), NOSPLIT, $0-72\n", neon.name)
	k.line("MOVD values_base+0(FP), R1")
	k.line("MOVD values_len+8(FP), R2")
	k.line("MOVD addends_base+24(FP), R3")
	k.line("MOVD packed_base+48(FP), R0")
	k.line("ADD R1, R2")
	k.loadConstants()
	k.fill(markerValue, nanCode)

	k.label("block")
	k.line("ADD $%d, R1, R5", 4*int8Block)
	k.line("VLD1R.P %d(R0), [V%d.S4]", scaleBytes, scaleValue)

	k.label("codes")
	k.line("VLD1.P %d(R0), %s", neonStep, registerList(i8, firstInput, 1))
	k.word("SXTL2.B", 0, firstInput+1, firstInput, 0)
	k.word("SXTL.B", 0, firstInput, firstInput, 0)
	for i := range 4 {
		x := firstAcc + i
		k.word([]string{"SXTL.H", "SXTL2.H"}[i%2], 0, x, firstInput+i/2, 0)
		k.sized("CMEQ", temporary, x, markerValue)
		k.word("SCVTF", 0, x, x, 0)
		k.sized("FMUL", x, x, scaleValue)
		k.word("ORR", 0, x, x, temporary) // all ones is a NaN
	}
	k.line("CBZ R3, added")
	k.line("VLD1.P %d(R3), %s", 4*neonStep, registerList(f32, firstInput, 4))
	for i := range 4 {
		k.sized("FADD", firstAcc+i, firstAcc+i, firstInput+i)
	}

	k.label("added")
	for i := range 4 {
		k.finish(firstAcc + i)
	}
	k.line("VST1.P %s, %d(R1)", registerList(f32, firstAcc, 4), 4*neonStep)
	k.line("CMP R5, R1")
	k.line("BLO codes")
	k.line("CMP R2, R1")
	k.line("BLO block")
	k.line("RET")
}

func (k neonKernel) fill(register int, lane uint32) {
	k.line("MOVD $%#x, R7", lane)
	k.line("VDUP R7, V%d.S4", register)
}

func (k neonKernel) label(name string) { fmt.Fprintf(k.text, "\n%s:\n", name) }
