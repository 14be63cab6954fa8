package hier

import (
	"context"
	"reflect"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

const (
	maxElementBytes = 64 << 10
	// customLap is what AllreduceFunc takes at a time.
	customLap = 1 << 20
)

// AllreduceValue is [Allreduce] of one value.
func AllreduceValue[T Number](ctx context.Context, c *Comm, value T, op Op) (T, error) {
	var result T
	err := c.call(ctx, call.Allreduce, func() error {
		room := c.dealer().room(callerIn, raw.SizeOf[T]())
		raw.As[T](room)[0] = value
		err := c.checkAndRun(call.Allreduce, typeOf[T](), op, 0, room, room)
		if err == nil {
			result = raw.As[T](room)[0]
		}
		return err
	})
	return result, err
}

// AllreduceFunc is [Allreduce] with the caller's own operation, which must be the
// same on every rank. Each element is folded in rank order, from the left, so
// combine need not be commutative or associative. It must not use the communicator.
//
// T is a plain type of 64 KiB at most: numbers, booleans, and arrays and structs of
// them. It must be the same on every rank too, but only its size is checked.
func AllreduceFunc[T any](ctx context.Context, c *Comm, dst, src []T, combine func(a, b T) T) error {
	return c.call(ctx, call.AllreduceFunc, func() error { return checkAndFold(c, dst, src, combine) })
}

func checkAndFold[T any](c *Comm, dst, src []T, combine func(a, b T) T) error {
	t := reflect.TypeFor[T]()
	switch {
	case combine == nil:
		return c.invalid("the function is nil")
	case !isPlain(t) || t.Size() == 0 || t.Size() > maxElementBytes:
		return c.invalid("%v cannot be sent: use numbers, booleans, and arrays and structs of them, of 1 byte to 64 KiB", t)
	case len(dst) != len(src):
		return c.invalid("dst has %d elements and src has %d: give them the same length", len(dst), len(src))
	}
	if err := checkBuffers(&call.Signature{}, c.rank, c.Size(), raw.Bytes(dst), raw.Bytes(src)); err != nil {
		return c.invalid("%w", err)
	}
	return c.dealer().allreduce(raw.Bytes(dst), raw.Bytes(src), int(t.Size()), func(result, next []byte) {
		results := raw.As[T](result)
		for i, element := range raw.As[T](next) {
			results[i] = combine(results[i], element)
		}
	})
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

// allreduce has every rank fold a small message whole. Of a large one, each folds a slice of every lap.
func (d *dealer) allreduce(dst, src []byte, element int, combine func(result, next []byte)) error {
	ranks := d.layout.Size()
	foldBlocks := func(all []byte, block, used int) []byte {
		for rank := 1; rank < ranks; rank++ {
			combine(all[:used], all[rank*block:][:used])
		}
		return all[:block]
	}
	s := call.Signature{Kind: call.Allgather, For: call.AllreduceFunc, Type: kernel.Uint8, Root: int32(element), Count: int64(len(src))}
	if plan.WayOf(s, d.layout) == plan.Carried {
		all := d.room(callerIn, ranks*len(src))
		err := d.round(s, all, src)
		if err == nil {
			copy(dst, foldBlocks(all, len(src), len(src)))
		}
		return err
	}
	s.Kind = call.AllreduceFunc
	err := d.round(s, nil, nil)
	for lap := max(1, customLap/ranks/element) * element * ranks; len(src) > 0 && err == nil; {
		length := min(lap, len(src))
		slice := (length/element + ranks - 1) / ranks * element
		padded, all := d.room(callerOut, ranks*slice), d.room(callerIn, ranks*slice)
		copy(padded, src[:length])
		s.Kind, s.For, s.Count = call.Alltoall, 0, int64(slice)
		if err = d.deal(s, call.AllreduceFunc, all, padded); err != nil {
			break
		}
		s.Kind, s.For = call.Allgather, call.AllreduceFunc
		err = d.round(s, padded, foldBlocks(all, slice, max(0, min(slice, length-d.rank*slice))))
		copy(dst, padded[:length])
		dst, src = dst[length:], src[length:]
	}
	return err
}
