package call

import (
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

// ParseKind reads the name of a collective, however it is spelt.
func ParseKind(name string) (Kind, error) {
	return parse[Kind]("a collective", CollectiveNames(), name)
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

// Check says what is wrong with a call on size ranks, apart from its buffers.
func (s Signature) Check(size int) error {
	switch {
	case s.Kind.Rooted() && (s.Root < 0 || int(s.Root) >= size):
		return BadRoot(int(s.Root), size)
	case s.Op >= kernel.NumOps:
		return fmt.Errorf("%v is not an operation: use one of %s", s.Op, strings.Join(kernel.OpNames(), ", "))
	case s.Kind.Reduces():
		return s.Op.Check(s.Type)
	}
	return nil
}

// BadRoot is the error of a root that is not among size ranks.
func BadRoot(root, size int) error {
	return fmt.Errorf("root %d is not a rank of this communicator: use 0 to %d", root, size-1)
}
