package resize

import (
	"context"
	"slices"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/control/agreement"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/setup"
	"github.com/hiercoll/hiercoll/internal/step"
)

// Grow makes a successor of the world that adds the ranks waiting to join, if there are any. It must run inside Comm.Do.
func Grow(c Communicator, options *config.Options) (grew bool, err error) {
	path, steps := c.Path(), c.Steps()
	if !path.IsWorld {
		return false, fault.New(fault.Invalid, path.Rank, "only the world can grow: call Grow on the communicator from Init, and then Split or Dup the result")
	}
	r, err := newResize(c, call.Grow, options)
	if err != nil {
		return false, err
	}
	if most, err := step.Max(steps, path.Job.Listener.Waiting()); err != nil || most == 0 {
		return false, err
	}
	first, count, err := assignIDs(steps, path.Job)
	if err != nil {
		return false, err
	}
	invited, cards := path.Job.Listener.Invite(steps.Context(), first, count, path.IDs, path.Group.SuccessorID(), path.Group.Failures.Timeout())
	defer func() {
		for _, n := range invited {
			n.Drop()
		}
	}()
	byRank, err := step.AllgatherJSON(steps, cards)
	joiners := slices.Concat(byRank...)
	if err != nil || len(joiners) == 0 {
		return false, err
	}
	if err := r.agreeToGrow(joiners); err != nil {
		return false, err
	}
	next := c.Succession().Next.Path()
	for _, n := range invited {
		n.Admit(steps.Context(), joiners, next.Settings, next.Group.Epoch)
	}
	return true, r.setUpSuccessor(steps.Context())
}

// assignIDs is collective. It returns the range of IDs for the new ranks that are connected to this rank's Listener.
func assignIDs(c step.Call, job *setup.Job) (first, count int, err error) {
	type offer struct{ waiting, nextID int64 }
	offers, err := step.Allgather(c, offer{int64(job.Listener.Waiting()), int64(job.NextID)})
	if err != nil {
		return 0, 0, err
	}
	for _, o := range offers {
		job.NextID = max(job.NextID, int(o.nextID))
	}
	room := config.MaxRanks - c.Size()
	for rank, o := range offers {
		taken := min(int(o.waiting), room)
		if rank == c.Rank() {
			first, count = job.NextID, taken
		}
		job.NextID, room = job.NextID+taken, room-taken
	}
	// Every rank must record these IDs as used before any is handed out, so that the survivors of a failure never reuse one.
	return first, count, step.Barrier(c)
}

// agreeToGrow makes the successor. If the ranks decide to shrink instead, it fails, and the program's later Shrink reuses that decision.
func (r *resize) agreeToGrow(joiners []*control.Peer) error {
	steps, failures := r.Steps(), r.Path().Group.Failures
	r.Path().Job.Plane.AddPeers(joiners)
	r.Succession().joiners = joiners
	if err := steps.ExpectRound(); err != nil {
		return err
	}
	defer context.AfterFunc(steps.Context(), failures.Wake)()
	d, err := r.agree(r.Communicator, steps.Check)
	if err != nil {
		return err
	}
	if d.grows {
		return r.succeed(r.Communicator, d)
	}
	if f := failures.Limit(); f != nil {
		return f
	}
	if missing := d.fates.Ranks(agreement.Silent, agreement.Ended, agreement.Dead); len(missing) > 0 {
		return fault.New(fault.Timeout, missing[0], "%v stopped answering in Grow; call Shrink to go on", phrase.Ranks(missing))
	}
	return fault.New(fault.Left, fault.NoRank, "another rank has called Shrink; call that to go on")
}
