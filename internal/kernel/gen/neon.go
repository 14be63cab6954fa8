package main

import (
	"fmt"
	"math/bits"
	"strings"
)

var neon = instructionSet{"neon", 16}

// Go's assembler lacks most vector arithmetic, so these are A64 encodings with
// their registers, and their lane size where they have a choice, left at zero.
var opcodes = map[string]uint32{
	"FADD": 0x4E20D400, "FMUL": 0x6E20DC00, "FDIV": 0x6E20FC00,
	"FMIN": 0x4EA0F400, "FMAX": 0x4E20F400, "FCMEQ": 0x4E20E400,
	"ADD": 0x4E208400, "MUL": 0x4E209C00, "CMGT": 0x4E203400, "CMHI": 0x6E203400,
	"UADDLP": 0x6E202800, "XTN": 0x0E212800, "UMLAL": 0x2E208000,
	"AND": 0x4E201C00, "ORR": 0x4EA01C00, "EOR": 0x6E201C00, "BIT": 0x6EA01C00, "BIF": 0x6EE01C00,
	"FCVTL": 0x0E217800, "FCVTN": 0x0E216800, "SHLL": 0x2E613800, "ADDHN": 0x0E604000,
	"FACGT": 0x6EA0EC00, "FCVTNS": 0x4E21A800, "SCVTF": 0x4E21D800,
	"MLA": 0x4E209400, "CMEQ": 0x6E208C00, "SMAX": 0x4E206400, "SMAXV": 0x4E30A800,
	"ADDHN2": 0x4E604000, "SQXTN": 0x0E214800, "SQXTN2": 0x4E214800,
	"SXTL.B": 0x0F08A400, "SXTL2.B": 0x4F08A400, "SXTL.H": 0x0F10A400, "SXTL2.H": 0x4F10A400,
}

// Vector registers.
const (
	firstAcc   = 0
	firstInput = 4
	temporary  = 16 // and the next
	realSign   = 27 // the sign bit of each complex element's real part
	nanValue   = 28
	divisor    = 29
	tieValue   = 30
	oneValue   = 31
)

// neonKernel emits one function. It keeps the destinations' headers in R0 to
// R1, the sources' in R2 to R3, the count in R4, the index in R5, a cursor over
// the headers in R6, an address in R7, the next index in R8 and the divisor's
// bits in R9.
type neonKernel struct {
	text *strings.Builder
	variant
}

func neonAssembly() ([]byte, error) { //nolint:unparam // it has the shape of every generator
	var out strings.Builder
	out.WriteString(header + "#include \"textflag.h\"\n")
	for _, v := range variants(neon) {
		neonKernel{&out, v}.emit()
	}
	codec := neonKernel{&out, variant{in: f32, out: f32}}
	codec.packInt8()
	codec.unpackInt8()
	return []byte(out.String()), nil
}

func (k neonKernel) emit() {
	fmt.Fprintf(k.text, "\nTEXT ·%s(SB), NOSPLIT, $0-64\n", k.function(neon.name))
	k.line("MOVD $%d, R7", sliceHeaderBytes)
	for i, param := range []string{"dsts", "srcs"} {
		k.line("MOVD %s_base+%d(FP), R%d", param, i*sliceHeaderBytes, 2*i)
		k.line("MOVD %s_len+%d(FP), R%d", param, i*sliceHeaderBytes+8, 2*i+1)
		k.line("MADD R7, R%d, R%d, R%[2]d", 2*i, 2*i+1)
	}
	k.line("MOVD count+48(FP), R4")
	if k.in.complex {
		k.line("ADD R4, R4") // from here on it counts lanes
	}
	k.line("MOVD ZR, R5")
	k.loadConstants()
	for _, unroll := range unrolls {
		k.loop(unroll)
	}
	k.line("RET")
}

func (k neonKernel) loadConstants() {
	broadcast := func(bits uint64, register int) {
		k.line("MOVD $%#x, R7", bits)
		k.line("VDUP R7, V%d.D2", register)
	}
	if k.in.float {
		broadcast(k.nanBits(), nanValue)
	}
	if k.out == bf16 {
		broadcast(1<<32|1, oneValue)
		broadcast(0x7FFF<<32|0x7FFF, tieValue)
	}
	if k.in.complex {
		k.line("MOVD $%#x, R7", uint64(1)<<(8*k.in.size-1))
		k.line("VDUP R7, V%d.D2", realSign)
	}
	if k.in == c128 {
		k.line("VMOV ZR, V%d.D[1]", realSign)
	}
	if !k.divides() {
		return
	}
	k.line("MOVD divisor+56(FP), R9")
	k.line("VDUP R9, V%d.D2", divisor)
	if k.in != f64 {
		k.line("FCVTDS F%d, F%[1]d", divisor)
		k.line("VDUP V%d.S[0], V%[1]d.S4", divisor)
	}
}

func (k neonKernel) loop(unroll int) {
	label := func(name string) { fmt.Fprintf(k.text, "\n%s%d:\n", name, unroll) }
	label("step")
	k.line("ADD $%d, R5, R8", unroll*neon.registerBytes/k.in.laneSize())
	k.line("CMP R4, R8")
	k.line("BGT done%d", unroll)
	k.line("MOVD R2, R6")
	k.load(firstAcc, unroll)
	k.line("CMP R3, R6")
	k.line("BEQ folded%d", unroll)

	label("fold")
	k.load(firstInput, unroll)
	for i := range unroll {
		k.fold(firstAcc+i, firstInput+i)
	}
	k.line("CMP R3, R6")
	k.line("BNE fold%d", unroll)

	label("folded")
	if k.divides() {
		k.line("CBZ R9, divided%d", unroll)
		for i := range unroll {
			k.sized("FDIV", firstAcc+i, firstAcc+i, divisor)
		}
		label("divided")
	}
	for i := range unroll {
		k.finish(firstAcc + i)
	}
	k.line("MOVD R0, R6")

	label("store")
	k.nextBuffer(k.out)
	k.line("VST1 %s, (R7)", registerList(k.out, firstAcc, unroll))
	k.line("CMP R1, R6")
	k.line("BNE store%d", unroll)
	k.line("MOVD R8, R5")
	k.line("B step%d", unroll)
	label("done")
}

func (k neonKernel) nextBuffer(e element) {
	k.line("MOVD.P %d(R6), R7", sliceHeaderBytes)
	k.line("ADD R5<<%d, R7, R7", bits.TrailingZeros(uint(e.size)))
}

func (k neonKernel) load(first, count int) {
	k.nextBuffer(k.in)
	k.line("VLD1 (R7), %s", registerList(k.in, first, count))
	if widen, isHalf := map[element]string{f16: "FCVTL", bf16: "SHLL"}[k.in]; isHalf {
		for r := first; r < first+count; r++ {
			k.word(widen, 0, r, r, 0)
		}
	}
}

func (k neonKernel) fold(acc, x int) {
	switch {
	case k.in.complex:
		k.multiplyComplex(acc, x)
	case k.in.float:
		k.sized(map[string]string{"Sum": "FADD", "Prod": "FMUL", "Min": "FMIN", "Max": "FMAX"}[k.op], acc, acc, x)
	case k.op == "Sum":
		k.sized("ADD", acc, acc, x)
	case k.op == "Prod" && k.in == i64:
		k.multiplyDoublewords(acc, x)
	case k.op == "Prod":
		k.sized("MUL", acc, acc, x)
	case k.op == "Min" || k.op == "Max":
		k.sized(map[bool]string{false: "CMGT", true: "CMHI"}[k.in.unsigned], temporary, acc, x)
		k.word(map[string]string{"Min": "BIT", "Max": "BIF"}[k.op], 0, acc, x, temporary)
	default:
		k.word(map[string]string{"And": "AND", "Or": "ORR", "Xor": "EOR"}[k.op], 0, acc, acc, x)
	}
}

// multiplyComplex makes (a, b) times (c, d) as (ac, ad) + (-bd, bc).
func (k neonKernel) multiplyComplex(acc, x int) {
	lanes := map[element]string{c64: "S4", c128: "D2"}[k.in]
	k.line("VTRN2 V%d.%s, V%[1]d.%[2]s, V%d.%[2]s", acc, lanes, temporary)
	k.line("VTRN1 V%d.%s, V%[1]d.%[2]s, V%[1]d.%[2]s", acc, lanes)
	k.sized("FMUL", acc, acc, x)
	if k.in == c64 {
		k.line("VREV64 V%d.S4, V%[1]d.S4", x)
	} else {
		k.line("VEXT $8, V%d.B16, V%[1]d.B16, V%[1]d.B16", x)
	}
	k.sized("FMUL", temporary, temporary, x)
	k.word("EOR", 0, temporary, temporary, realSign)
	k.sized("FADD", acc, acc, temporary)
}

// multiplyDoublewords adds up the products of their 32-bit halves, since NEON multiplies no wider lanes.
func (k neonKernel) multiplyDoublewords(acc, x int) {
	const words = 2 // the size code of 32-bit lanes
	k.line("VREV64 V%d.S4, V%d.S4", x, temporary)
	k.word("MUL", words, temporary, temporary, acc)
	k.word("XTN", words, temporary+1, acc, 0)
	k.word("XTN", words, x, x, 0)
	k.word("UADDLP", words, acc, temporary, 0)
	k.line("VSHL $32, V%d.D2, V%[1]d.D2", acc)
	k.word("UMLAL", words, acc, temporary+1, x)
}

func (k neonKernel) finish(acc int) {
	if !k.in.float {
		return
	}
	k.sized("FCMEQ", temporary, acc, acc)
	k.word("BIF", 0, acc, nanValue, temporary)
	switch k.out {
	case f16:
		k.word("FCVTN", 0, acc, acc, 0)
	case bf16:
		k.line("VUSHR $16, V%d.S4, V%d.S4", acc, temporary)
		k.word("AND", 0, temporary, temporary, oneValue)
		k.sized("ADD", temporary, temporary, tieValue)
		k.word("ADDHN", 0, acc, acc, temporary)
	}
}

// sized emits an instruction whose lanes are as wide as the kernel's.
func (k neonKernel) sized(name string, d, n, m int) {
	size := bits.TrailingZeros(uint(k.in.laneSize()))
	if name[0] == 'F' {
		size -= 2 // one bit: single or double
	}
	k.word(name, size, d, n, m)
}

func (k neonKernel) word(name string, size, d, n, m int) {
	k.line("WORD $%#08x // %s into V%d", opcodes[name]|uint32(size<<22|m<<16|n<<5|d), name, d)
}

func (k neonKernel) line(format string, args ...any) { fmt.Fprintf(k.text, "\t"+format+"\n", args...) }

func registerList(e element, first, count int) string {
	arrangement := "B16"
	if e.size < e.laneSize() {
		arrangement = "H4"
	}
	names := make([]string, count)
	for i := range names {
		names[i] = fmt.Sprintf("V%d.%s", first+i, arrangement)
	}
	return "[" + strings.Join(names, ", ") + "]"
}
