package kernel

import (
	"fmt"
	"math/bits"
	"reflect"
)

// Type is the type of one element of a buffer.
type Type uint8

// The element types. Their numbers are part of the wire protocol.
const (
	Int8 Type = iota
	Int16
	Int32
	Int64
	Uint8
	Uint16
	Uint32
	Uint64
	Float16
	BFloat16
	Float32
	Float64
	Complex64
	Complex128
	NumTypes
)

// A family is the types that the same operations apply to.
type family uint8

const (
	signed family = iota
	unsigned
	halfFloat
	realFloat
	complexFloat
)

var types = [NumTypes]struct {
	name   string
	log2   int // of the size
	family family
	// sumsAs is the type whose Sum has the same effect on bits.
	sumsAs Type
}{
	Int8: {"int8", 0, signed, Int8}, Int16: {"int16", 1, signed, Int16}, Int32: {"int32", 2, signed, Int32}, Int64: {"int64", 3, signed, Int64},
	Uint8: {"uint8", 0, unsigned, Int8}, Uint16: {"uint16", 1, unsigned, Int16}, Uint32: {"uint32", 2, unsigned, Int32}, Uint64: {"uint64", 3, unsigned, Int64},
	Float16: {"float16", 1, halfFloat, Float16}, BFloat16: {"bfloat16", 1, halfFloat, BFloat16},
	Float32: {"float32", 2, realFloat, Float32}, Float64: {"float64", 3, realFloat, Float64},
	Complex64: {"complex64", 3, complexFloat, Float32}, Complex128: {"complex128", 4, complexFloat, Float64},
}

var typesByKind = [...]Type{
	reflect.Int8: Int8, reflect.Int16: Int16, reflect.Int32: Int32, reflect.Int64: Int64,
	reflect.Uint8: Uint8, reflect.Uint16: Uint16, reflect.Uint32: Uint32, reflect.Uint64: Uint64,
	reflect.Int: map[int]Type{32: Int32, 64: Int64}[bits.UintSize], reflect.Uint: map[int]Type{32: Uint32, 64: Uint64}[bits.UintSize],
	reflect.Float32: Float32, reflect.Float64: Float64, reflect.Complex64: Complex64, reflect.Complex128: Complex128,
}

// TypeOf names the number type T. F16 and BF16 are the Go types that stand for the half floats.
func TypeOf[T, F16, BF16 any]() Type {
	switch any((*T)(nil)).(type) {
	case *F16:
		return Float16
	case *BF16:
		return BFloat16
	}
	return typesByKind[reflect.TypeFor[T]().Kind()]
}

// TypeNames lists the types' names, indexed by Type.
func TypeNames() (names []string) {
	for _, t := range types {
		names = append(names, t.name)
	}
	return names
}

func (t Type) String() string {
	if t >= NumTypes {
		return fmt.Sprintf("type(%d)", uint8(t))
	}
	return types[t].name
}

func log2Size(t Type) int { return types[t].log2 & 7 }

// Size is the number of bytes in one element.
func (t Type) Size() int { return 1 << log2Size(t) }

// Count is the number of elements in so many bytes.
func (t Type) Count(bytes int) int { return bytes >> log2Size(t) }

// IsInteger reports whether t is a signed or unsigned integer type.
func (t Type) IsInteger() bool { return t.IsSigned() || types[t].family == unsigned }

// IsSigned reports whether t is a signed integer type.
func (t Type) IsSigned() bool { return types[t].family == signed }

// IsHalf reports whether t is one of the two 16-bit floats.
func (t Type) IsHalf() bool { return types[t].family == halfFloat }

// IsComplex reports whether t is a complex type.
func (t Type) IsComplex() bool { return types[t].family == complexFloat }

// Op combines two elements. Every Op is commutative, bit for bit.
type Op uint8

// The operations. Their numbers are part of the wire protocol.
const (
	Sum Op = iota
	Avg
	Prod
	Min
	Max
	And
	Or
	Xor
	NumOps
)

var opNames = [NumOps]string{"Sum", "Avg", "Prod", "Min", "Max", "And", "Or", "Xor"}

// OpNames lists the operations' names, indexed by Op.
func OpNames() []string { return opNames[:] }

func (op Op) String() string {
	if op >= NumOps {
		return fmt.Sprintf("Op(%d)", uint8(op))
	}
	return opNames[op]
}

// Check says why op cannot combine elements of type t, or returns nil.
func (op Op) Check(t Type) error {
	switch {
	case op == Avg && t.IsInteger():
		return fmt.Errorf("%v needs a floating type, not %v: use Sum and divide by Size", op, t)
	case (op == Min || op == Max) && t.IsComplex():
		return fmt.Errorf("%v needs an ordered type, not %v: use Sum, Avg or Prod", op, t)
	case op.IsBitwise() && !t.IsInteger():
		return fmt.Errorf("%v needs an integer type, not %v: use Sum, Avg, Prod, Min or Max", op, t)
	}
	return nil
}

// Rounds reports whether op can give a float that is none of its inputs.
func (op Op) Rounds() bool { return op == Sum || op == Avg || op == Prod }

// IsBitwise reports whether op works on each bit alone.
func (op Op) IsBitwise() bool { return op == And || op == Or || op == Xor }
