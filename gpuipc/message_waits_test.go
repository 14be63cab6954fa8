//go:build system

package gpuipc_test

import (
	"cmp"
	"context"
	"fmt"
	"testing"

	"github.com/hiercoll/hiercoll/gpuipc"
	"github.com/hiercoll/hiercoll/hier"
)

func TestEveryWaitOfAMessageIsNeeded(t *testing.T) {
	lines := waitsIn(t, 3, `q\.(signal|hold)\(`, "slot.go")
	removeEachWait(t, lines, "2,1", lateWork)
}

// lateWork surrounds calls with queued work that writes src before and after, and reads dst after.
// The ranks then wait for their streams one by one, so nothing runs early because some other rank wanted it.
var lateWork = register("late-work", func(ctx context.Context, r *rank) error {
	const block = 30000 // more pieces than there are slots
	length := block * r.Size()
	mapped, err := gpuipc.Alloc[byte](ctx, r.Comm, arenaBytes)
	plain, plainErr := r.own(unregistered, length)
	if err := cmp.Or(err, plainErr); err != nil {
		return err
	}
	part := func(i int) gpuBytes { return mapped.Slice(i*length, (i+1)*length) }
	input, zeros, dst, output := part(0), part(1), part(2), part(3)
	round := 0
	inputOf := func(rank int) []byte { return noise(length, rank, round) }
	try := func(src gpuBytes, first int, call func() (want []byte, err error)) error {
		round++
		if err := cmp.Or(gpuipc.Upload(ctx, r.Comm, input, inputOf(r.Rank()), r.stream), r.queueCopy(src, input, r.stream)); err != nil {
			return err
		}
		want, err := call()
		err = cmp.Or(err, r.queueCopy(output, dst, r.stream), r.queueCopy(src, zeros, r.stream))
		for turn := 0; err == nil && turn < r.Size(); turn++ {
			if err = hier.Barrier(ctx, r.host); err == nil && r.Rank() == (first+turn)%r.Size() {
				err = r.Wait(ctx, r.stream)
			}
		}
		if err == nil && holds(ctx, r, output.Slice(0, len(want)), want...) != nil {
			err = fmt.Errorf("wrong elements in round %d", round)
		}
		return err
	}
	send := func(src gpuBytes, to int) ([]byte, error) {
		switch r.Rank() {
		case 0:
			return nil, gpuipc.Send(ctx, r.Comm, src, to, 0, r.stream)
		case to:
			return inputOf(0), gpuipc.Recv(ctx, r.Comm, dst, 0, 0, r.stream)
		}
		return nil, nil
	}
	for _, c := range []struct {
		src       gpuBytes
		to, first int
	}{{part(4), 1, 0}, {part(4), 1, 1}, {plain, 1, 0}, {plain, 2, 0}} {
		if err := try(c.src, c.first, func() ([]byte, error) { return send(c.src, c.to) }); err != nil {
			return err
		}
	}
	err = try(plain, 0, func() (want []byte, _ error) {
		for rank := range r.Size() {
			want = append(want, inputOf(rank)[r.Rank()*block:][:block]...)
		}
		return want, gpuipc.Alltoall(ctx, r.Comm, dst, plain, r.stream)
	})
	if err != nil {
		return err
	}

	// Free must let the receiver's copy finish.
	brief, err := gpuipc.Alloc[byte](ctx, r.Comm, length)
	if err != nil {
		return err
	}
	_, err = send(brief, 1)
	return cmp.Or(err, gpuipc.Free(ctx, r.Comm, brief), r.Wait(ctx, r.stream), r.free(plain))
})
