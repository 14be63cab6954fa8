package comm

import (
	"context"
	"slices"

	"github.com/hiercoll/hiercoll/internal/control/status"
)

// MPI is the library beside which a communicator runs. That has one of the same ranks, and serves some of its collectives.
type MPI struct {
	// Progress moves MPI's own messages. A collective calls it while it waits, on the caller's goroutine.
	Progress func()
	// Calls lists this rank's latest collectives, whoever served them. Any goroutine may call it.
	Calls func() *status.Calls
}

// SetMPI is called once, before the first collective.
func (c *Comm) SetMPI(mpi *MPI) {
	c.engine.Waiter.Progress = mpi.Progress
	c.mpi.Store(mpi)
}

// LayoutNodes is the number of nodes between which the communicator uses the network.
func (c *Comm) LayoutNodes() int { return len(c.layout.Nodes) }

// CallsOf asks some ranks for their MPI.Calls. A rank that does not answer has nil.
func (c *Comm) CallsOf(ctx context.Context, ranks []int) []*status.Calls {
	ids, _ := c.subset(ranks)
	calls := make([]*status.Calls, len(ranks))
	for i, row := range c.job.Plane.Gather(ctx, ids) {
		if row.Report == nil {
			continue
		}
		if at := slices.IndexFunc(row.Report.Comms, func(r status.CommReport) bool { return r.Key == c.group.Key() }); at >= 0 {
			calls[i] = row.Report.Comms[at].Calls
		}
	}
	return calls
}

func (c *Comm) mpiCalls() *status.Calls {
	if mpi := c.mpi.Load(); mpi != nil {
		return mpi.Calls()
	}
	return nil
}
