package setup

import (
	"fmt"
	"math"
	"time"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/coll"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/step"
	"github.com/hiercoll/hiercoll/internal/transport"
)

// fabricGain is how much faster MPI must be, at either size, to show that it has a better network than our TCP, and not the same one.
const fabricGain = 2

// trialSums are the Allreduces that compare two networks.
var trialSums = [...]struct{ bytes, repeats int }{{8, 12}, {1 << 20, 3}}

// IsLent reports whether the lanes run over MPI's messages.
func (p *Path) IsLent() bool { return p.network.choice.Name == config.NetMPI }

// ConsiderLender moves the lanes to MPI's messages, if a setting or a trial says so. A communicator of
// some of the world's ranks follows the world, which is otherwise nil. Send and Recv stay where they are.
func (p *Path) ConsiderLender(c step.Call, lender transport.Lender, world *Path) error {
	switch {
	case !p.needsNetwork(p.Settings):
	case p.Settings.Net == config.NetMPI:
		closeAll(p.borrow(lender))
	case world != nil && world.IsLent():
		closeAll(p.borrow(lender))
		p.network.choice = world.network.choice
	case world == nil && p.Settings.Net == "auto" && p.Settings.Encrypt != config.On && p.crossesHostsOverBase():
		return p.tryLender(c, lender)
	}
	return nil
}

// borrow moves the lanes to a lender, and returns their own transports open.
func (p *Path) borrow(lender transport.Lender) (own []inter.Transport) {
	own = p.Engine.SwapTransports(transport.OpenLent(lender, p.Engine.Channels()), true)
	p.Engine.SetLink(plan.Link{}, 1)
	return own
}

// tryLender times both networks, and leaves the lanes on the better one.
func (p *Path) tryLender(c step.Call, lender transport.Lender) error {
	ours, err := timeSums(c)
	if err != nil {
		return err
	}
	own := p.borrow(lender)
	theirs, err := timeSums(c)
	why := fmt.Sprintf("sums of 8 bytes and 1 MiB took %v and %v over TCP, and %v and %v over MPI's messages", ours[0], ours[1], theirs[0], theirs[1])
	short, long := float64(ours[0])/float64(theirs[0]), float64(ours[1])/float64(theirs[1])
	if err != nil || max(short, long) < fabricGain || short*long < 1 {
		p.Engine.SetTransports(own, false)
		p.useLink(p.Link())
		p.network.choice.Why += "; " + why
	} else {
		closeAll(own)
		p.network.choice = coll.Choice{Name: config.NetMPI, Why: why}
	}
	if err == nil && p.Rank == 0 {
		p.Log.Info(fmt.Sprintf("nodes talk over %s: %s", p.Transport(), why))
	}
	return err
}

// timeSums returns, for each of trialSums, the best time of the slowest rank.
func timeSums(c step.Call) (took [len(trialSums)]time.Duration, err error) {
	for i, sum := range trialSums {
		values, best := make([]byte, sum.bytes), math.MaxInt
		for range sum.repeats {
			began := time.Now()
			if err := c.Step(call.Signature{Kind: call.Allreduce, Type: kernel.Uint8, Op: kernel.Or, Count: int64(sum.bytes)}, values, values); err != nil {
				return took, err
			}
			slowest, err := step.Max(c, int(time.Since(began)))
			if err != nil {
				return took, err
			}
			best = min(best, slowest)
		}
		took[i] = time.Duration(best).Round(100 * time.Nanosecond)
	}
	return took, nil
}
