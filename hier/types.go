package hier

import (
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
)

// Number is the types that collectives take. Types defined on uint8 and uint16
// are left out, so that another library's small float is not summed as an
// integer: see [AsFloat16] and [AsBFloat16].
type Number interface {
	~int8 | ~int16 | ~int32 | ~int64 | ~int | uint8 | uint16 | ~uint32 | ~uint64 | ~uint |
		~float32 | ~float64 | ~complex64 | ~complex128 | Float16 | BFloat16
}

// An Op combines the ranks' elements.
type Op uint8

// The operations.
const (
	Sum  = Op(kernel.Sum)
	Avg  = Op(kernel.Avg) // the sum divided by the number of ranks; not for integers
	Prod = Op(kernel.Prod)
	Min  = Op(kernel.Min) // not for complex types
	Max  = Op(kernel.Max) // not for complex types
	And  = Op(kernel.And) // bitwise, for integers
	Or   = Op(kernel.Or)  // bitwise, for integers
	Xor  = Op(kernel.Xor) // bitwise, for integers
)

func (op Op) String() string { return kernel.Op(op).String() }

// MarshalText returns the operation's name.
func (op Op) MarshalText() ([]byte, error) { return []byte(op.String()), nil }

// UnmarshalText reads an operation's name, in any letter case.
func (op *Op) UnmarshalText(name []byte) error {
	parsed, err := call.ParseOp(string(name))
	if err == nil {
		*op = Op(parsed)
	}
	return err
}

// typeOf is where generics stop: below it are bytes and a kernel.Type.
func typeOf[T Number]() kernel.Type {
	if _, is := any((*T)(nil)).(*float32); is { // the commonest, spared the reflection
		return kernel.Float32
	}
	return kernel.TypeOf[T, Float16, BFloat16]()
}
