package hier

import (
	"context"
	"fmt"
	"reflect"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// AllreduceValue is [Allreduce] of one value.
func AllreduceValue[T Number](ctx context.Context, c *Comm, value T, op Op) (T, error) {
	var bits [2]uint64 // room for any Number, and aligned for it
	element := &raw.As[T](raw.Bytes(bits[:]))[0]
	*element = value
	if err := c.core().RunOnValue(ctx, &call.Args{Kind: call.Allreduce, Type: typeOf[T](), Op: kernel.Op(op)}, &bits); err != nil {
		clear(bits[:])
		return *element, err
	}
	return *element, nil
}

// AllreduceFunc is [Allreduce] with the caller's own operation, which must be the
// same on every rank. Each element is folded in rank order, from the left, so
// combine need not be commutative or associative. It must not use the communicator.
//
// T is a plain type of 64 KiB at most: numbers, booleans, and arrays and structs of
// them. It must be the same on every rank too, but only its size is checked.
func AllreduceFunc[T any](ctx context.Context, c *Comm, dst, src []T, combine func(a, b T) T) error {
	a, err := foldArgs(dst, src, combine)
	if err != nil {
		return c.core().Refuse(ctx, call.AllreduceFunc, err)
	}
	return c.core().Run(ctx, a)
}

func foldArgs[T any](dst, src []T, combine func(a, b T) T) (*call.Args, error) {
	t := reflect.TypeFor[T]()
	switch {
	case combine == nil:
		return nil, errNilFunction
	case !isPlain(t) || t.Size() == 0 || t.Size() > call.MaxElementBytes:
		return nil, fmt.Errorf("%v cannot be sent: use numbers, booleans, and arrays and structs of them, of 1 byte to 64 KiB", t)
	}
	fold := func(result, next []byte) {
		results := raw.As[T](result)
		for i, element := range raw.As[T](next) {
			results[i] = combine(results[i], element)
		}
	}
	return &call.Args{Kind: call.AllreduceFunc, Type: kernel.Uint8, Root: int(t.Size()), Dst: raw.Bytes(dst), Src: raw.Bytes(src), Fold: fold}, nil
}

func isPlain(t reflect.Type) bool {
	switch kind := t.Kind(); kind {
	case reflect.Array:
		return isPlain(t.Elem())
	case reflect.Struct:
		for i := range t.NumField() {
			if !isPlain(t.Field(i).Type) {
				return false
			}
		}
		return true
	default:
		return kind >= reflect.Bool && kind <= reflect.Complex128
	}
}
