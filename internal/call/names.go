package call

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/hiercoll/hiercoll/internal/kernel"
)

// aliases are the names that NCCL, MPI and PyTorch use.
var aliases = map[string]string{
	"broadcast": "bcast", "send": "pingpong", "recv": "pingpong",
	"float": "float32", "double": "float64", "half": "float16", "int": "int32",
	"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64", "byte": "uint8",
	"product": "prod", "mean": "avg", "band": "and", "bor": "or", "bxor": "xor",
}

// Names lists the names of a class's kinds, in lower case.
func Names(class Class) (names []string) {
	for _, k := range Kinds(class) {
		names = append(names, strings.ToLower(k.String()))
	}
	return names
}

// ParseKind reads the name of a collective or of a pattern of messages, however it is spelt.
func ParseKind(name string) (Kind, error) {
	index, err := parse[uint8]("a collective", Names(Collective|Pattern), name)
	return Kinds(Collective | Pattern)[index], err
}

// ParseType reads the name of an element type.
func ParseType(name string) (kernel.Type, error) {
	return parse[kernel.Type]("a type", kernel.TypeNames(), name)
}

// ParseOp reads the name of an operation.
func ParseOp(name string) (kernel.Op, error) {
	return parse[kernel.Op]("an operation", kernel.OpNames(), name)
}

func parse[T ~uint8](what string, names []string, name string) (T, error) {
	plain := strings.ToLower(strings.NewReplacer("_", "", "-", "", " ", "").Replace(name))
	index := slices.IndexFunc(names, func(good string) bool {
		return strings.EqualFold(good, plain) || strings.EqualFold(good, aliases[plain])
	})
	if index < 0 {
		return 0, fmt.Errorf("%.64q is not %s: use one of %s", name, what, strings.ToLower(strings.Join(names, ", ")))
	}
	return T(index), nil
}

// Parse reads and checks a call as users describe it, for size ranks. An empty type is float32.
// The type of AllreduceFunc may also be an array such as "[24]byte".
func Parse(collective string, count int, typeName string, op kernel.Op, root, size int) (s Signature, err error) {
	if s.Kind, err = ParseKind(collective); err != nil || s.Kind == Barrier {
		return s, err
	}
	element := 0
	if _, notArray := fmt.Sscanf(typeName, "[%d]byte", &element); notArray != nil || s.Kind != AllreduceFunc {
		if s.Type, err = ParseType(cmp.Or(typeName, "float32")); err != nil {
			return s, err
		}
		element = s.Type.Size()
	}
	switch {
	case element < 1 || element > MaxElementBytes:
		return s, errors.New("an element must have 1 byte to 64 KiB")
	case count < 0 || int64(count) > MaxBytes/int64(s.Kind.Blocks(size)*element):
		return s, errors.New("the count must be 0 or more, and the buffer 128 TiB at most")
	case s.Kind == AllreduceFunc:
		return Signature{Kind: s.Kind, Type: kernel.Uint8, Count: int64(count * element), Folded: SizeOfElement(element)}, nil
	}
	if s, err = (&Args{Kind: s.Kind, Type: s.Type, Op: op, Root: root}).Signature(size, 0, 0); err != nil {
		return s, err
	}
	s.Count = int64(count)
	return s, s.CheckOp()
}

// Describe is the reverse of Parse.
func (s Signature) Describe() (collective string, count int, typeName string, root int) {
	collective = strings.ToLower(s.Kind.String())
	switch s.Kind {
	case Barrier:
		return collective, 0, "", 0
	case AllreduceFunc:
		return collective, int(s.Count) / s.Folded.Bytes(), fmt.Sprintf("[%d]byte", s.Folded.Bytes()), 0
	}
	return collective, int(s.Count), s.Type.String(), int(s.Root)
}
