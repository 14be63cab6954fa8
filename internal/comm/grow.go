package comm

import (
	"context"
	"errors"
	"slices"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/control/agreement"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// Grow returns the world with the ranks that wait to join it, in c's place. If none waits, it returns c.
func (c *Comm) Grow(ctx context.Context, options *config.Options) (*Comm, error) {
	grew := false
	err := c.Do(ctx, call.Grow, func() error {
		if !c.isWorld {
			return c.Invalid(errors.New("only the world can grow: call Grow on the communicator from Init, and then Split or Dup the result"))
		}
		r, err := c.newResize(call.Grow, options)
		if err != nil {
			return err
		}
		most := raw.Bytes([]int64{int64(c.job.listener.Waiting())})
		err = c.step(call.Signature{Kind: call.Allreduce, Type: kernel.Int64, Op: kernel.Max, Count: 1}, most, most)
		if err == nil && raw.As[int64](most)[0] > 0 {
			grew, err = c.grow(ctx, r)
		}
		return err
	})
	switch {
	case err != nil:
		return nil, err
	case grew:
		return c.handOver(call.Grow)
	}
	return c, nil
}

func (c *Comm) grow(ctx context.Context, r *resize) (grew bool, err error) {
	first, count, err := c.assignIDs()
	if err != nil {
		return false, err
	}
	invited, cards := c.job.listener.Invite(ctx, first, count, c.ids, c.group.SuccessorID(), c.Failures().Timeout())
	defer func() {
		for _, n := range invited {
			n.Drop()
		}
	}()
	byRank, err := AllgatherJSON(c, cards)
	joiners := slices.Concat(byRank...)
	if err != nil || len(joiners) == 0 {
		return false, err
	}
	if err := c.agreeToGrow(r, joiners); err != nil {
		return false, err
	}
	for _, n := range invited {
		n.Admit(ctx, joiners, c.next.comm.settings, c.next.comm.group.Epoch)
	}
	return true, c.setUpSuccessor(ctx, call.Grow)
}

// assignIDs returns the IDs for the new ranks that wait at this one.
func (c *Comm) assignIDs() (first, count int, err error) {
	type offer struct{ waiting, nextID int64 }
	offers, err := Allgather(c, offer{int64(c.job.listener.Waiting()), int64(c.job.nextID)})
	if err != nil {
		return 0, 0, err
	}
	j, room := c.job, config.MaxRanks-c.Size()
	for _, o := range offers {
		j.nextID = max(j.nextID, int(o.nextID))
	}
	for rank, o := range offers {
		taken := min(int(o.waiting), room)
		if rank == c.rank {
			first, count = j.nextID, taken
		}
		j.nextID, room = j.nextID+taken, room-taken
	}
	// Whoever survives must know that these are used, before any process has one.
	return first, count, c.Barrier()
}

// agreeToGrow makes the successor. If the ranks decide on a Shrink instead, it leaves that for the program's call of Shrink to find.
func (c *Comm) agreeToGrow(r *resize, joiners []*control.Peer) error {
	c.job.Plane.AddPeers(joiners)
	c.next.joiners = joiners
	if err := c.monitor.expectRound(); err != nil {
		return err
	}
	defer context.AfterFunc(c.monitor.ctx, c.Failures().Wake)()
	d, err := c.agree(r, c.monitor.Check)
	if err != nil {
		return err
	}
	if d.grows {
		c.next.comm, err = c.succeed(r, d)
		return err
	}
	if f := c.Fault(); f != nil {
		return f
	}
	if missing := d.fates.Ranks(agreement.Silent, agreement.Ended, agreement.Dead); len(missing) > 0 {
		return fault.New(fault.Timeout, missing[0], "%s stopped answering in Grow; call Shrink to go on", fault.Ranks(missing))
	}
	return fault.New(fault.Left, fault.NoRank, "another rank has called Shrink; call that to go on")
}
