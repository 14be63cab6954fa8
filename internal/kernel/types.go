package kernel

import (
	"fmt"
	"math/bits"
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

var typeNames = [NumTypes]string{
	"int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
	"float16", "bfloat16", "float32", "float64", "complex64", "complex128",
}

var typeSizes = [NumTypes]int{1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16}

// TypeNames lists the types' names, indexed by Type.
func TypeNames() []string { return typeNames[:] }

func (t Type) String() string {
	if t >= NumTypes {
		return fmt.Sprintf("type(%d)", uint8(t))
	}
	return typeNames[t]
}

func log2Size(t Type) int { return bits.TrailingZeros(uint(typeSizes[t])) }

// Size is the number of bytes in one element.
func (t Type) Size() int { return typeSizes[t] }

// Count is the number of elements in so many bytes.
func (t Type) Count(bytes int) int { return bytes >> log2Size(t) }

// IsInteger reports whether t is a signed or unsigned integer type.
func (t Type) IsInteger() bool { return t <= Uint64 }

// IsHalf reports whether t is one of the two 16-bit floats.
func (t Type) IsHalf() bool { return t == Float16 || t == BFloat16 }

// IsComplex reports whether t is a complex type.
func (t Type) IsComplex() bool { return t == Complex64 || t == Complex128 }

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
	case op >= And && !t.IsInteger():
		return fmt.Errorf("%v needs an integer type, not %v: use Sum, Avg, Prod, Min or Max", op, t)
	}
	return nil
}

// Rounds reports whether op can give a float that is none of its inputs.
func (op Op) Rounds() bool { return op <= Prod }
