package hier

import (
	"context"
	"fmt"
	"reflect"
	"strings"
	"sync"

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
		return *element, front.Error(err)
	}
	return *element, nil
}

// AllreduceFunc is [Allreduce] with the caller's own operation, which must be the
// same on every rank. Each element is folded in rank order, from the left, so
// combine need not be commutative or associative. It must not use the communicator.
//
// T is a plain type of 64 KiB at most: numbers, booleans, and arrays and structs of
// them. It must be the same on every rank too, or all get [ErrMismatch]. The ranks
// compare its name and its fields' names, order and types. They ignore packages and
// tags, so two programs may each declare it.
func AllreduceFunc[T any](ctx context.Context, c *Comm, dst, src []T, combine func(a, b T) T) error {
	a, err := foldArgs(dst, src, combine)
	if err != nil {
		return front.Error(c.core().Refuse(ctx, call.AllreduceFunc, err))
	}
	return front.Error(c.core().Run(ctx, a))
}

func foldArgs[T any](dst, src []T, combine func(a, b T) T) (*call.Args, error) {
	t := reflect.TypeFor[T]()
	element, isPlain := elementOf(t)
	switch {
	case combine == nil:
		return nil, errNilFunction
	case !isPlain || t.Size() == 0 || t.Size() > call.MaxElementBytes:
		return nil, fmt.Errorf("%v cannot be sent: use numbers, booleans, and arrays and structs of them, of 1 byte to 64 KiB", t)
	}
	fold := func(result, next []byte) {
		results := raw.As[T](result)
		for i, operand := range raw.As[T](next) {
			results[i] = combine(results[i], operand)
		}
	}
	return &call.Args{
		Kind: call.AllreduceFunc, Type: kernel.Uint8, Folded: call.SizeOfElement(int(t.Size())), Dst: raw.Bytes(dst), Src: raw.Bytes(src),
		UserOp: &call.UserOperation{Fold: fold, Element: element},
	}, nil
}

// elements maps each plain type to its call.Element, since describing one takes longer than a small call.
var elements sync.Map

func elementOf(t reflect.Type) (element call.Element, isPlain bool) {
	if known, ok := elements.Load(t); ok {
		return known.(call.Element), true
	}
	description, isPlain := describe(t)
	if isPlain {
		element = call.NewElement(description)
		elements.Store(t, element)
	}
	return element, isPlain
}

// describe writes out a plain type, as in "span struct{from int32; to int32}".
func describe(t reflect.Type) (text string, isPlain bool) {
	switch kind := t.Kind(); kind {
	case reflect.Array:
		text, isPlain = describe(t.Elem())
		text = fmt.Sprintf("[%d]%s", t.Len(), text)
	case reflect.Struct:
		var fields []string
		for field := range t.Fields() {
			if text, isPlain = describe(field.Type); !isPlain {
				return "", false
			}
			fields = append(fields, field.Name+" "+text)
		}
		text, isPlain = "struct{"+strings.Join(fields, "; ")+"}", true
	default:
		text, isPlain = kind.String(), kind >= reflect.Bool && kind <= reflect.Complex128
	}
	// A generic type's arguments name their packages. The fields show them too.
	if name, _, _ := strings.Cut(t.Name(), "["); name != "" && name != text {
		text = name + " " + text
	}
	return text, isPlain
}
