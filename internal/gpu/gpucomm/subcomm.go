package gpucomm

import (
	"context"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/step"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// A subComm is some of a Comm's ranks, with a host communicator of their own. Its errors name ranks of the Comm.
type subComm struct {
	*comm.Comm
	ranks []int // in the Comm
}

func (s subComm) run(ctx context.Context, a *call.Args) error {
	return fault.Renumber(s.Run(ctx, a), s.ranks)
}

func (s subComm) barrier(ctx context.Context) error {
	return s.run(ctx, &call.Args{Kind: call.Barrier})
}

// gatherFixed returns each rank's value, of a type that holds no pointers.
func gatherFixed[T any](ctx context.Context, s subComm, own T) ([]T, error) {
	all := make([]T, s.Size())
	return all, s.run(ctx, &call.Args{Kind: call.Allgather, Type: kernel.Uint8, Dst: raw.Bytes(all), Src: raw.Bytes([]T{own})})
}

// gather returns each rank's value, of any type that JSON can carry, as a call of some kind.
func gather[T any](ctx context.Context, kind call.Kind, c *comm.Comm, own T) (all []T, err error) {
	err = c.Do(ctx, kind, func() (err error) {
		all, err = step.AllgatherJSON(c.Steps(), own)
		return err
	})
	return all, err
}
