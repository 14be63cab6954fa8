package gpuipc

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// A subComm is some of a Comm's ranks, with a hier.Comm of their own.
type subComm struct {
	*hier.Comm
	ranks []int // in the Comm
}

// renumber gives the culprit of the team's error its rank in the Comm.
func (t subComm) renumber(err error) error {
	f, isFault := errors.AsType[*fault.Fault](err)
	if !isFault || f.Rank == fault.NoRank {
		return err
	}
	f = f.At(0)
	f.Rank = t.ranks[f.Rank]
	return f
}

// gatherFixed returns each rank's value, of a type that holds no pointers.
func gatherFixed[T any](ctx context.Context, c *hier.Comm, own T) ([]T, error) {
	all := make([]T, c.Size())
	return all, hier.Allgather(ctx, c, raw.Bytes(all), raw.Bytes([]T{own}))
}

// gather returns each rank's value, of any type that JSON can carry.
func gather[T any](ctx context.Context, c *hier.Comm, own T) ([]T, error) {
	text, err := json.Marshal(own)
	if err != nil {
		return nil, err
	}
	longest := []int{len(text)}
	if err := hier.Allreduce(ctx, c, longest, longest, hier.Max); err != nil {
		return nil, err
	}
	width := longest[0]
	texts, all := make([]byte, c.Size()*width), make([]T, c.Size())
	err = hier.Allgather(ctx, c, texts, append(text, bytes.Repeat([]byte{' '}, width-len(text))...))
	for rank := 0; err == nil && rank < len(all); rank++ {
		err = json.Unmarshal(texts[rank*width:][:width], &all[rank])
	}
	return all, err
}
