// Package setup builds what a communicator's calls run on.
//
// [Join] makes a process part of a [Job]. A [Blueprint] says which of the job's ranks a communicator has; split.go
// works that out for Split and Dup. A [Path] is one rank's data path in the communicator, and is built in three stages:
//
//	Connect  the control links, the node's segment, and lanes over TCP
//	Upgrade  RDMA and multicast, where they pass a trial on all ranks
//	Measure  the delay and the rate between the hosts, unless a parent has done that
package setup

import (
	"context"
	"slices"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/coll"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// A Blueprint says what a communicator is made of.
type Blueprint struct {
	Job   *Job
	Group *control.Group
	// IDs and Members describe each rank.
	IDs      []int
	Members  []plan.Member
	Settings *config.Config
	UserLog  *zap.Logger // nil unless the program gave one
	IsWorld  bool
	// ParentLink is what the communicator that this one is made from knows of its network.
	ParentLink plan.Link
	// OnGPU says that all calls are on GPU memory.
	OnGPU bool
}

// Inherit returns the blueprint of a communicator that is made from this one. It has no ranks yet.
func (b *Blueprint) Inherit(group *control.Group) Blueprint {
	return Blueprint{Job: b.Job, Group: group, Settings: b.Settings, UserLog: b.UserLog}
}

// Subset describes some of the ranks.
func (b *Blueprint) Subset(ranks []int) (ids []int, members []plan.Member) {
	for _, rank := range ranks {
		ids, members = append(ids, b.IDs[rank]), append(members, b.Members[rank])
	}
	return ids, members
}

// A Path is one rank's data path in a communicator. Its exported fields never change once it is connected.
type Path struct {
	Blueprint
	Rank int
	// NodeRanks are the ranks on this node, and LocalRank is this rank's index among them.
	NodeRanks []int
	LocalRank int
	Labels    *phrase.Labels
	Log       *zap.Logger
	Engine    *coll.Engine
	Waiter    *wait.Waiter // the engine's
	Layout    *plan.Layout

	segment     segment
	network     network
	link        atomic.Pointer[plan.Link]
	gpus        atomic.Pointer[plan.GPUs]
	directLanes []*inter.Lane
}

// NewPath returns this rank's path, which is not yet connected. Its engine serves owner, and waits with waiter.
func NewPath(b Blueprint, owner coll.Communicator, waiter *wait.Waiter) *Path {
	job := b.Job
	p := &Path{Blueprint: b, Rank: slices.Index(b.IDs, job.Rank), Labels: job.labels.Subset(b.IDs), Engine: coll.NewEngine(owner, waiter), Waiter: waiter}
	p.NodeRanks = p.RanksWhere(func(rank int) bool { return b.Members[rank].Node == b.Members[p.Rank].Node })
	p.LocalRank = slices.Index(p.NodeRanks, p.Rank)
	p.Log = newLogger(b.UserLog, b.Settings.Log, p.Labels).With(zap.Int("rank", job.labels.Rank(job.Rank)))
	waiter.Goroutines = len(p.RanksWhere(func(rank int) bool { return p.peer(rank).Process == p.peer(p.Rank).Process })) > 1
	waiter.Backoff.UnderQuota = job.underQuota
	return p
}

// Size is the number of ranks.
func (p *Path) Size() int { return len(p.IDs) }

// RanksWhere lists the ranks that meet a condition.
func (p *Path) RanksWhere(holds func(rank int) bool) (ranks []int) {
	for rank := range p.IDs {
		if holds(rank) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// AllRanks lists the ranks from 0.
func (p *Path) AllRanks() []int { return p.RanksWhere(func(int) bool { return true }) }

func (p *Path) peer(rank int) *control.Peer { return p.Job.Plane.Peer(p.IDs[rank]) }

// Connect is the first stage of set-up. It runs in step.Await.
func (p *Path) Connect(ctx context.Context) error {
	if err := p.Group.Connect(ctx); err != nil {
		return err
	}
	p.Layout = plan.NewLayout(p.Members, &p.Settings.Values)
	if p.spansHosts() {
		p.Layout.MakeRoomForLinks()
	}
	if err := p.shareSegment(ctx); err != nil {
		return err
	}
	p.Engine.Place(coll.Inputs{Layout: p.Layout, Settings: &p.Settings.Values}, p.Rank, p.segment.memory, p.segment.events)
	if p.Settings.UsesLinear() {
		flat := plan.Flat(p.Members)
		p.Engine.PlaceFlat(flat, coll.PrivateSegment(flat, p.Rank))
	}
	if err := p.Engine.Node().Reserve(&plan.Round{Piggybacked: true}); err != nil {
		return err
	}
	if err := p.openBaseLanes(); err != nil || p.LocalRank > 0 {
		return err
	}
	for _, fallback := range p.fallbacks() {
		p.Log.Info(fallback)
	}
	return nil
}

// Close releases the path, however far its set-up has come. No call may be in progress.
func (p *Path) Close() error {
	p.Group.Leave() // after this, the control plane no longer touches the segment
	p.Engine.CloseTransports()
	p.Engine.SetMulticast(nil)
	p.CloseDirectLanes()
	return p.segment.close()
}
