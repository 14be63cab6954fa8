// Package gpucomm is the untyped communicator for GPU memory, under package gpuipc and `hiercoll bench`.
//
// Each call is a call of a host communicator, the world. That keeps the calls in order,
// compares the ranks' signatures and spreads failures. The ranks of an IPC domain, and the
// leaders of a lane, each have a communicator of their own for the steps of a call.
package gpucomm

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/setup"
	"github.com/hiercoll/hiercoll/internal/step"
	"github.com/hiercoll/hiercoll/internal/trial"
)

// A Comm is one rank's end of a communicator for GPU memory. See gpuipc.Comm.
type Comm struct {
	*device
	*layout
	rank int

	world  *comm.Comm
	domain subComm // the node's ranks; unused if they cannot use IPC
	lane   subComm // empty unless this rank leads one

	// main is the stream of all collectives, which keeps them in order.
	main      cuda.Stream
	link      cuda.Event
	peers     *peers      // nil in an IPC domain of one rank
	pipeline  *pipeline   // nil unless this rank leads a lane
	gpuDirect *directLane // nil unless it does so under GPUDirect RDMA
	scratch   cuda.Ptr    // see setAside

	links     links
	sendIDs   sendIDs
	exchanges atomic.Int32 // calls of Exchange in progress

	// Only collectives change the regions and the peers' memory. They hold mappings for that, since messages read both.
	mappings      sync.RWMutex
	regions       map[uint64]*region // by the allocation's ID
	registrations uint64

	owned   ownedObjects
	life    sync.RWMutex // calls hold it shared, and Close alone
	closing atomic.Bool
}

// New returns a communicator of c's ranks and settings, in which this rank uses the GPU of an ordinal.
func New(ctx context.Context, c *comm.Comm, device int) (*Comm, error) {
	world, err := c.Dup(ctx, &config.Options{Goroutines: true})
	if err != nil {
		return nil, callError("New", err)
	}
	g := &Comm{rank: world.Rank(), world: world, regions: map[uint64]*region{}}
	if g.device, err = openDevice(device, g.rank); err == nil {
		err = g.within(func() error { return g.setUp(ctx) })
	}
	if err != nil {
		err = callError("New", g.fail(err))
		_ = g.Close() // the first error says more
		return nil, err
	}
	return g, nil
}

// Rank is this process's number in the communicator, from 0.
func (c *Comm) Rank() int {
	if c == nil {
		return -1
	}
	return c.rank
}

// Size is the number of ranks.
func (c *Comm) Size() int {
	if c == nil {
		return 0
	}
	return c.world.Size()
}

func (c *Comm) setUp(ctx context.Context) (err error) {
	if c.main, err = c.newStream(); err != nil {
		return err
	}
	if c.link, err = c.newEvent(); err != nil {
		return err
	}

	nodeOf := nodesOf(c.world)
	c.domain.ranks = c.world.Path().NodeRanks
	if c.domain.Comm, err = c.world.SplitType(ctx, setup.Node); err != nil {
		return err
	}
	why, err := c.tryIPC(ctx)
	if err != nil {
		return err
	}
	whyNoIPC, err := c.agreeOnDomains(ctx, why)
	if err != nil {
		return err
	}
	c.layout = newLayout(nodeOf, whyNoIPC, &c.world.Path().Settings.Values)
	if whyNoIPC[nodeOf[c.rank]] != "" {
		if err := c.giveUpIPC(ctx); err != nil {
			return err
		}
	}
	if c.distributed() {
		if err := c.joinLane(ctx); err != nil {
			return err
		}
	}
	if err := c.openLinks(); err != nil {
		return err
	}
	return c.world.Do(ctx, call.New, func() error { return step.Barrier(c.world.Steps()) }) // so that New fails on all ranks or none
}

// agreeOnDomains returns, for each node on which some rank cannot use IPC, the first such rank's reason.
func (c *Comm) agreeOnDomains(ctx context.Context, own string) (map[int]string, error) {
	reasons, err := gather(ctx, call.New, c.world, own)
	whyNoIPC := map[int]string{}
	for rank, why := range reasons {
		node := c.world.Path().Members[rank].Node
		whyNoIPC[node] = cmp.Or(whyNoIPC[node], why)
	}
	return whyNoIPC, err
}

func (c *Comm) giveUpIPC(ctx context.Context) error {
	tried := c.peers
	if c.peers = nil; tried == nil {
		return nil
	}
	return fault.Renumber(tried.close(ctx, func() error { return nil }), c.domain.ranks)
}

// runTrial runs a trial as a call of the world. If it fails, it returns the objection.
func (c *Comm) runTrial(ctx context.Context, t *trial.Trial) (failed *trial.Objection, err error) {
	t.Log, t.Labels = c.world.Path().Log, c.world.Path().Labels
	err = c.world.Do(ctx, call.New, func() error {
		objections, _, err := t.Run(c.world.Steps())
		if len(objections) > 0 {
			failed = &objections[0]
		}
		return err
	})
	return failed, err
}

func (c *Comm) joinLane(ctx context.Context) (err error) {
	index := c.localIndexOf[c.rank]
	if index >= c.lanes {
		index = -1
	}
	if c.lane.Comm, err = c.world.Split(ctx, index, c.domainOf[c.rank]); err != nil {
		return err
	}
	if index >= 0 {
		c.lane.ranks = c.ranksOfLane(index)
	}
	if c.whyNotDirect, err = c.tryDirect(ctx); err == nil && index >= 0 && !c.isDirect() {
		c.pipeline, err = c.newPipeline()
	}
	return err
}

// Within runs body with the communicator's context current, for a caller that needs the driver itself.
func (c *Comm) Within(body func(cuda.Driver) error) error {
	return c.within(func() error { return body(c.driver) })
}
