package main

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/pass"
	"github.com/mmcloughlin/avo/printer"
	"github.com/mmcloughlin/avo/reg"
)

var (
	avx512 = instructionSet{"avx512", 64}
	avx2   = instructionSet{"avx2", 32}
)

const (
	sliceHeaderBytes = 24
	pairUnroll       = 2
	compareUnordered = operand.U8(3)
	roundToNearest   = operand.U8(0)
)

// x86Kernel emits one function.
type x86Kernel struct {
	*build.Context
	variant
	set instructionSet

	index, count, divisorBits    reg.Register
	nan, sign, divisor, one, tie reg.VecVirtual
	lowBytes                     reg.VecVirtual // of each 16-bit word
	mask                         reg.Register   // nil before the masked step
	narrowLanes                  int            // 0 before the narrow steps
}

func x86Assembly() ([]byte, error) {
	ctx := build.NewContext()
	for _, set := range []instructionSet{avx512, avx2} {
		for _, v := range variants(set) {
			(&x86Kernel{Context: ctx, variant: v, set: set}).emit()
		}
	}
	codec := &x86Kernel{Context: ctx, variant: variant{in: f32, out: f32}, set: avx2}
	codec.packInt8()
	codec.unpackInt8()
	file, err := ctx.Result()
	if err != nil {
		return nil, err
	}
	if err := pass.Compile.Execute(file); err != nil {
		return nil, err
	}
	text, err := printer.NewGoAsm(printer.Config{}).Print(file)
	_, body, _ := bytes.Cut(text, []byte("\n\n")) // avo's own header
	return append([]byte(header), body...), err
}

func (k *x86Kernel) emit() {
	k.Function(k.function(k.set.name))
	k.SignatureExpr("func(dsts, srcs [][]byte, count int, divisor float64)")
	srcs, srcsEnd := k.sliceList("srcs")
	dsts, dstsEnd := k.sliceList("dsts")
	k.count = k.Load(k.Param("count"), k.GP64())
	if k.in.complex {
		k.ADDQ(k.count, k.count) // from here on it counts lanes
	}
	k.index = k.GP64()
	k.XORQ(k.index, k.index)
	k.loadConstants()
	k.pairLoop(1, srcs, dsts)
	k.pairLoop(2, srcs, dsts)
	for _, unroll := range unrolls {
		k.loop(unroll, unroll*k.set.registerBytes/k.in.laneSize(), srcs, srcsEnd, dsts, dstsEnd)
	}
	if k.set == avx512 {
		k.maskedStep(srcs, srcsEnd, dsts, dstsEnd)
	} else {
		// AVX2's masked stores are slow on AMD processors, and take no bytes or 16-bit words.
		for _, lanes := range slices.Compact([]int{max(8/k.in.laneSize(), k.in.lanes()), k.in.lanes()}) {
			k.narrowLanes = lanes
			k.loop(1, lanes, srcs, srcsEnd, dsts, dstsEnd)
		}
	}
	k.VZEROUPPER()
	k.RET()
}

func (k *x86Kernel) sliceList(param string) (first, end reg.Register) {
	first = k.Load(k.Param(param).Base(), k.GP64())
	end = k.Load(k.Param(param).Len(), k.GP64())
	k.IMUL3Q(operand.U8(sliceHeaderBytes), end, end)
	k.ADDQ(first, end)
	return first, end
}

// loadConstants must emit no SSE instruction: one among AVX ones costs 110 ns on Zen 3.
func (k *x86Kernel) loadConstants() {
	if k.in.float {
		k.nan = k.broadcast(k.nanBits())
	}
	if k.op == "Max" && k.in.float || k.in == u64 {
		k.sign = k.broadcast(byWidth[uint64](k, 0x80000000_80000000, 1<<63))
	}
	if k.op == "Prod" && k.in == i8 {
		k.lowBytes = k.broadcast(0x00FF00FF_00FF00FF)
	}
	if k.out == bf16 {
		k.one, k.tie = k.broadcast(1<<32|1), k.broadcast(0x7FFF<<32|0x7FFF)
	}
	if k.divides() {
		param, _ := k.Param("divisor").Resolve() // it is in the signature
		k.divisorBits, k.divisor = k.GP64(), k.vector()
		k.MOVQ(param.Addr, k.divisorBits)
		scalar := k.divisor.AsX()
		k.VMOVQ(k.divisorBits, scalar)
		if k.in != f64 {
			k.VCVTSD2SS(scalar, scalar, scalar)
		}
		byWidth(k, k.VBROADCASTSS, k.VBROADCASTSD)(scalar, k.divisor)
	}
}

// pairLoop does the bulk of the commonest case, two sources and no division, with
// every pointer in a register. In cache that is 1.4 times as fast as loop.
func (k *x86Kernel) pairLoop(outputs int, srcs, dsts reg.Register) {
	step, done := fmt.Sprintf("pairTo%d", outputs), fmt.Sprintf("pairedTo%d", outputs)
	for _, list := range []struct {
		name   string
		length int
	}{{"srcs", 2}, {"dsts", outputs}} {
		k.CMPQ(k.Load(k.Param(list.name).Len(), k.GP64()), operand.U8(list.length))
		k.JNE(operand.LabelRef(done))
	}
	if k.divides() {
		k.TESTQ(k.divisorBits, k.divisorBits)
		k.JNE(operand.LabelRef(done))
	}
	pointers := func(list reg.Register, length int) (all []reg.Register) {
		for i := range length {
			all = append(all, k.GP64())
			k.MOVQ(operand.Mem{Base: list, Disp: i * sliceHeaderBytes}, all[i])
		}
		return all
	}
	from, to := pointers(srcs, 2), pointers(dsts, outputs)
	lanes := k.set.registerBytes / k.in.laneSize()
	at := func(buffer reg.Register, e element, i int) operand.Mem {
		return operand.Mem{Base: buffer, Index: k.index, Scale: uint8(e.size), Disp: (i - pairUnroll) * lanes * e.size}
	}

	k.ADDQ(operand.U32(pairUnroll*lanes), k.index) // it runs a step ahead
	k.CMPQ(k.index, k.count)
	k.JG(operand.LabelRef(step + "end"))
	k.Label(step)
	for i := range pairUnroll {
		acc := k.load(at(from[0], k.in, i))
		k.fold(acc, k.load(at(from[1], k.in, i)))
		result := k.finish(acc)
		for _, buffer := range to {
			k.VMOVUPS(result, at(buffer, k.out, i))
		}
	}
	k.ADDQ(operand.U32(pairUnroll*lanes), k.index)
	k.CMPQ(k.index, k.count)
	k.JLE(operand.LabelRef(step))
	k.Label(step + "end")
	k.SUBQ(operand.U32(pairUnroll*lanes), k.index)
	k.Label(done)
}

// loop repeats a step of unroll registers, which hold so many lanes in all, while that many are left.
func (k *x86Kernel) loop(unroll, lanes int, srcs, srcsEnd, dsts, dstsEnd reg.Register) {
	step, done, next := fmt.Sprint("step", lanes), fmt.Sprint("done", lanes), k.GP64()
	k.Label(step)
	k.LEAQ(operand.Mem{Base: k.index, Disp: lanes}, next)
	k.CMPQ(next, k.count)
	k.JG(operand.LabelRef(done))
	k.step(fmt.Sprint(lanes), unroll, srcs, srcsEnd, dsts, dstsEnd)
	k.MOVQ(next, k.index)
	k.JMP(operand.LabelRef(step))
	k.Label(done)
}

// maskedStep does the elements that do not fill a register. It touches no memory past them.
func (k *x86Kernel) maskedStep(srcs, srcsEnd, dsts, dstsEnd reg.Register) {
	bits := k.GP64()
	k.SUBQ(k.index, k.count)
	k.JLE(operand.LabelRef("doneMasked"))
	k.XORQ(bits, bits)
	k.BTSQ(k.count, bits)
	k.DECQ(bits)
	k.mask = k.K()
	k.KMOVQ(bits, k.mask)
	k.step("Masked", 1, srcs, srcsEnd, dsts, dstsEnd)
	k.Label("doneMasked")
}

// step folds unroll registers of every source, and stores them to every destination. Its labels end in suffix.
func (k *x86Kernel) step(suffix string, unroll int, srcs, srcsEnd, dsts, dstsEnd reg.Register) {
	label := func(name string) string { return name + suffix }
	ref := func(name string) operand.LabelRef { return operand.LabelRef(label(name)) }
	lanes := k.set.registerBytes / k.in.laneSize()
	cursor, buffer := k.GP64(), k.GP64()
	at := func(e element, i int) operand.Mem {
		return operand.Mem{Base: buffer, Index: k.index, Scale: uint8(e.size), Disp: i * lanes * e.size}
	}

	k.MOVQ(operand.Mem{Base: srcs}, buffer)
	accs := make([]reg.VecVirtual, unroll)
	for i := range accs {
		accs[i] = k.load(at(k.in, i))
	}
	k.LEAQ(operand.Mem{Base: srcs, Disp: sliceHeaderBytes}, cursor)
	k.CMPQ(cursor, srcsEnd)
	k.JE(ref("folded"))

	k.Label(label("fold"))
	k.MOVQ(operand.Mem{Base: cursor}, buffer)
	for i, acc := range accs {
		k.fold(acc, k.load(at(k.in, i)))
	}
	k.ADDQ(operand.U8(sliceHeaderBytes), cursor)
	k.CMPQ(cursor, srcsEnd)
	k.JNE(ref("fold"))

	k.Label(label("folded"))
	if k.divides() {
		k.TESTQ(k.divisorBits, k.divisorBits)
		k.JE(ref("divided"))
		for _, acc := range accs {
			byWidth(k, k.VDIVPS, k.VDIVPD)(k.divisor, acc, acc)
		}
		k.Label(label("divided"))
	}
	results := make([]reg.Register, unroll)
	for i, acc := range accs {
		results[i] = k.finish(acc)
	}
	k.MOVQ(dsts, cursor)

	k.Label(label("store"))
	k.MOVQ(operand.Mem{Base: cursor}, buffer)
	for i, result := range results {
		k.store(result, at(k.out, i))
	}
	k.ADDQ(operand.U8(sliceHeaderBytes), cursor)
	k.CMPQ(cursor, dstsEnd)
	k.JNE(ref("store"))
}

func (k *x86Kernel) store(result reg.Register, to operand.Mem) {
	switch low, bytes := result.(reg.Vec).AsX(), k.narrowLanes*k.out.size; {
	case k.mask != nil:
		map[int]func(...operand.Op){1: k.VMOVDQU8, 2: k.VMOVDQU16, 4: k.VMOVDQU32, 8: k.VMOVDQU64}[k.out.size](result, k.mask, to)
	case bytes == 0:
		k.VMOVUPS(result, to)
	case bytes <= 2:
		map[int]func(index, x, to operand.Op){1: k.VPEXTRB, 2: k.VPEXTRW}[bytes](operand.U8(0), low, to)
	default:
		k.moveNarrow(bytes, low, to)
	}
}

// loadNarrow reads the few bytes of a narrow step, and zeros the rest of the register.
func (k *x86Kernel) loadNarrow(memory operand.Mem, low reg.Register) {
	bytes := k.narrowLanes * k.in.size
	if bytes > 2 {
		k.moveNarrow(bytes, memory, low)
		return
	}
	word := k.GP32()
	map[int]func(from, to operand.Op){1: k.MOVBLZX, 2: k.MOVWLZX}[bytes](memory, word)
	k.VMOVD(word, low)
}

func (k *x86Kernel) moveNarrow(bytes int, from, to operand.Op) {
	if bytes == 16 {
		k.VMOVUPS(from, to)
	} else {
		map[int]func(from, to operand.Op){4: k.VMOVD, 8: k.VMOVQ}[bytes](from, to)
	}
}

// load reads one register of lanes. A float Max is computed as -Min(-a, -b), and uint64 is compared as int64: both flip the sign bit.
func (k *x86Kernel) load(memory operand.Mem) reg.VecVirtual {
	x, from := k.vector(), operand.Op(memory)
	if k.mask != nil {
		if from = x; k.in.size < k.in.laneSize() {
			from = x.AsY()
		}
		map[int]func(m, k, x operand.Op){1: k.VMOVDQU8_Z, 2: k.VMOVDQU16_Z, 4: k.VMOVDQU32_Z, 8: k.VMOVDQU64_Z}[k.in.size](memory, k.mask, from)
	} else if k.narrowLanes > 0 {
		from = x.AsX()
		k.loadNarrow(memory, x.AsX())
	}
	switch {
	case k.in == f16:
		k.VCVTPH2PS(from, x)
	case k.in == bf16:
		k.VPMOVZXWD(from, x)
		k.VPSLLD(operand.U8(16), x, x)
	case from == operand.Op(memory) || k.mask != nil:
		k.VMOVUPS(from, x)
	}
	if k.sign != nil {
		k.VXORPS(k.sign, x, x)
	}
	return x
}

func (k *x86Kernel) fold(acc, x reg.VecVirtual) {
	extreme := k.op == "Min" || k.op == "Max"
	switch {
	case extreme && k.in.float:
		// VMIN returns its second operand on a NaN or two zeros. Taking both
		// orders and joining the bits keeps the NaN, and prefers -0.
		other, minimum := k.vector(), byWidth(k, k.VMINPS, k.VMINPD)
		minimum(acc, x, other)
		minimum(x, acc, acc)
		k.VORPS(other, acc, acc)
	case extreme && k.in.size == 8 && k.set == avx2:
		takeX := k.vector()
		if k.op == "Min" {
			k.VPCMPGTQ(x, acc, takeX)
		} else {
			k.VPCMPGTQ(acc, x, takeX)
		}
		k.VBLENDVPD(takeX, x, acc, acc)
	case k.in.complex:
		k.multiplyComplex(acc, x)
	case k.op == "Prod" && k.in == i8:
		k.multiplyBytes(acc, x)
	case k.op == "Prod" && k.in == i64:
		k.multiplyQuadwords(acc, x)
	default:
		map[string]func(...operand.Op){
			"SumFloat16": k.VADDPS, "SumBFloat16": k.VADDPS, "SumFloat32": k.VADDPS, "SumFloat64": k.VADDPD,
			"ProdFloat16": k.VMULPS, "ProdBFloat16": k.VMULPS, "ProdFloat32": k.VMULPS, "ProdFloat64": k.VMULPD,
			"ProdInt16": k.VPMULLW, "ProdInt32": k.VPMULLD,
			"MinInt8": k.VPMINSB, "MinInt16": k.VPMINSW, "MinUint8": k.VPMINUB, "MinUint16": k.VPMINUW, "MinUint32": k.VPMINUD,
			"MaxInt8": k.VPMAXSB, "MaxInt16": k.VPMAXSW, "MaxUint8": k.VPMAXUB, "MaxUint16": k.VPMAXUW, "MaxUint32": k.VPMAXUD,
			"SumInt8": k.VPADDB, "SumInt16": k.VPADDW, "SumInt32": k.VPADDD, "SumInt64": k.VPADDQ,
			"MinInt32": k.VPMINSD, "MinInt64": k.VPMINSQ, "MaxInt32": k.VPMAXSD, "MaxInt64": k.VPMAXSQ,
			"AndUint8": k.VANDPS, "OrUint8": k.VORPS, "XorUint8": k.VXORPS,
		}[k.op+k.in.name](x, acc, acc)
	}
}

// finish turns an accumulator into the register to store.
func (k *x86Kernel) finish(acc reg.VecVirtual) reg.Register {
	if k.sign != nil {
		k.VXORPS(k.sign, acc, acc)
	}
	if !k.in.float {
		return acc
	}
	compare := byWidth(k, k.VCMPPS, k.VCMPPD)
	if k.set == avx512 {
		isNaN := k.K()
		compare(compareUnordered, acc, acc, isNaN)
		byWidth(k, k.VMOVAPS, k.VMOVAPD)(k.nan, isNaN, acc)
	} else {
		isNaN := k.vector()
		compare(compareUnordered, acc, acc, isNaN)
		k.VBLENDVPS(isNaN, k.nan, acc, acc)
	}
	half := acc.AsX()
	if k.set == avx512 {
		half = acc.AsY()
	}
	switch k.out {
	case f16:
		k.VCVTPS2PH(roundToNearest, acc, half)
	case bf16:
		k.roundToBFloat16(acc, half)
	default:
		return acc
	}
	return half
}

func (k *x86Kernel) roundToBFloat16(acc reg.VecVirtual, half reg.Register) {
	odd := k.vector()
	k.VPSRLD(operand.U8(16), acc, odd)
	k.VANDPS(k.one, odd, odd)
	k.VPADDD(k.tie, acc, acc)
	k.VPADDD(odd, acc, acc)
	k.VPSRLD(operand.U8(16), acc, acc)
	if k.set == avx512 {
		k.VPMOVDW(acc, half)
		return
	}
	k.VPACKUSDW(acc, acc, acc)
	k.VPERMQ(operand.U8(0b1000), acc, acc)
}

func (k *x86Kernel) vector() reg.VecVirtual {
	if k.set == avx512 {
		return k.ZMM()
	}
	return k.YMM()
}

func (k *x86Kernel) broadcast(bits uint64) reg.VecVirtual {
	word, x := k.GP64(), k.vector()
	k.MOVQ(operand.U64(bits), word)
	k.VMOVQ(word, x.AsX())
	k.VPBROADCASTQ(x.AsX(), x)
	return x
}

// byWidth picks between the single- and double-precision form of something.
func byWidth[T any](k *x86Kernel, single, double T) T {
	if k.in.size == 8 {
		return double
	}
	return single
}
