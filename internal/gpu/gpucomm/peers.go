package gpucomm

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/trial"
)

// granule is the size of the blocks in which the driver shares memory. A smaller
// allocation would expose its neighbours.
const granule = 2 << 20

// A phase is a point at which the streams of an IPC domain's ranks synchronize.
type phase int

const (
	ready    phase = iota // the inputs are written, and the outputs are no longer read
	finished              // the outputs are written, and the inputs are no longer read
	numPhases
)

// peers is what the ranks of an IPC domain have of each other.
type peers struct {
	driver     cuda.Driver
	localIndex int
	ranks      []peer
	staging    cuda.Ptr // this rank's
	// teardown is for the last barrier. No collective uses it, so a failed one leaves it whole.
	teardown *comm.Comm
}

// A peer is one rank's exports, at their addresses in this process.
type peer struct {
	events [numPhases]cuda.Event
	links  []linkEvents        // by the local index of the other end; of another rank, only those for this one
	memory map[uint64]cuda.Ptr // by the number of the registration
}

// staging is the number of a rank's staging buffer. Registrations count from 1.
const staging = 0

// handles are the IPC handles that a rank sends to the others of its node, in New.
type handles struct {
	Process, UUID string
	Staging       []byte
	Events        [][]byte
	Links         [][][]byte // by the local index of the other end
}

// process tells this process from any other, whatever their PID namespaces.
var process = rand.Text()

// tryIPC has the node's ranks open each other's staging buffers and events. Only
// trying shows whether that works. It returns why not, if not.
func (c *Comm) tryIPC(ctx context.Context) (why string, err error) {
	size := c.domain.Size()
	t := &trial.Trial{Ranks: c.domain.ranks, Otherwise: func(all []trial.Objection) phrase.Phrase {
		return phrase.Of("this node stages GPU memory through the host: %v", all[0].Why)
	}}
	if why := forbidden(size, &c.world.Path().Settings.Values); why != "" {
		t.Stages = []trial.Stage{{IsProbe: true, Do: func(*trial.Attempt) error { return errors.New(why) }}}
	} else if size > 1 {
		teardown, err := c.domain.Dup(ctx, config.Collect([]hier.Option{hier.WithTimeout(0), hier.WithLogger(zap.NewNop())}))
		if err != nil {
			return "", fault.Renumber(err, c.domain.ranks)
		}
		c.peers = &peers{driver: c.driver, localIndex: c.domain.Rank(), ranks: make([]peer, size), teardown: teardown}
		for localIndex := range size {
			c.peers.ranks[localIndex] = peer{links: make([]linkEvents, size), memory: map[uint64]cuda.Ptr{}}
		}
		t.Stages = append([]trial.Stage{{Do: c.exportHandles}, {Do: c.openHandles}}, c.patternStages(ctx)...)
	}
	failed, err := c.runTrial(ctx, t)
	if failed != nil {
		why = t.Labels.Text(failed.Why)
	}
	return why, err
}

func (c *Comm) exportHandles(a *trial.Attempt) error {
	own := handles{Process: process, UUID: c.UUID}
	if err := c.peers.export(&own, (stagingChunks+messageChunks)*chunkBytes(nodesOf(c.world), &c.world.Path().Settings.Values)); err != nil {
		return phrase.Errorf("rank %d cannot export to other processes: %w", phrase.Rank(c.rank), err)
	}
	a.Note = own
	return nil
}

func (c *Comm) openHandles(a *trial.Attempt) error {
	for localIndex, other := range trial.Notes[handles](a) {
		own, theirs := phrase.Rank(c.rank), phrase.Rank(c.domain.ranks[localIndex])
		if own == theirs {
			continue
		} else if other.Process == process {
			return phrase.Errorf("ranks %d and %d are in one process, which cannot open its own IPC handles", own, theirs)
		}
		if err := c.peers.open(&c.peers.ranks[localIndex], other); err != nil {
			return phrase.Errorf("rank %d cannot open the IPC handles of rank %d: %w; %s", own, theirs, err, c.adviceOnIPC(other.UUID))
		}
	}
	return nil
}

func (c *Comm) adviceOnIPC(uuid string) string {
	visible, _ := c.driver.Devices() // it worked a moment ago
	for _, d := range visible {
		if d.UUID == uuid {
			return "different GPUs need peer access (see `hiercoll topo`), and containers need one /dev/shm and one IPC and PID namespace"
		}
	}
	return "it does not see that rank's GPU" + visibility() + ": let every rank see all of the node's GPUs, and choose with PickDevice"
}

func (p *peers) export(to *handles, stagingBytes int) error {
	own := &p.ranks[p.localIndex]
	base, err := p.driver.Alloc(roundUp(stagingBytes, granule))
	if err != nil {
		return err
	}
	own.memory[staging], p.staging = base, base
	memory, err := p.driver.ExportMemory(base)
	if err != nil {
		return err
	}
	to.Staging = memory[:]
	if to.Events, err = p.exportEvents(own.events[:]); err != nil {
		return err
	}
	to.Links = make([][][]byte, len(p.ranks))
	for other := 0; err == nil && other < len(p.ranks); other++ {
		if other != p.localIndex {
			to.Links[other], err = p.exportEvents(own.links[other][:])
		}
	}
	return err
}

// exportEvents fills events with new ones, and returns their handles.
func (p *peers) exportEvents(events []cuda.Event) (exported [][]byte, err error) {
	for i := range events {
		event, err := p.driver.NewEvent(true)
		if err != nil {
			return nil, err
		}
		events[i] = event
		handle, err := p.driver.ExportEvent(event)
		if err != nil {
			return nil, err
		}
		exported = append(exported, handle[:])
	}
	return exported, nil
}

func roundUp(n, multiple int) int { return roundDown(n+multiple-1, multiple) }

func (p *peers) open(other *peer, from handles) error {
	base, err := p.driver.ImportMemory(cuda.Handle(from.Staging))
	if err != nil {
		return err
	}
	other.memory[staging] = base
	return cmp.Or(p.importEvents(other.events[:], from.Events), p.importEvents(other.links[p.localIndex][:], from.Links[p.localIndex]))
}

func (p *peers) importEvents(events []cuda.Event, exported [][]byte) error {
	for i, handle := range exported {
		event, err := p.driver.ImportEvent(cuda.Handle(handle))
		if err != nil {
			return err
		}
		events[i] = event
	}
	return nil
}

// barrierOnStreams holds the main stream back until that of every rank of the domain has
// reached a phase. The host waits only until they have queued so far.
//
// A wait counts the records made before it, so the barrier must lie between the two.
// The phases alternate, so all have waited for an event before it is recorded again.
func (c *Comm) barrierOnStreams(ctx context.Context, phase phase) error {
	p := c.peers
	if p == nil {
		return nil
	}
	if err := c.driver.Record(p.ranks[p.localIndex].events[phase], c.main); err != nil {
		return err
	}
	err := c.domain.barrier(ctx)
	for localIndex := 0; err == nil && localIndex < len(p.ranks); localIndex++ {
		if localIndex != p.localIndex {
			err = c.driver.WaitFor(c.main, p.ranks[localIndex].events[phase])
		}
	}
	return err
}

// close ends the sharing in the order that the driver demands: every rank closes
// its imports, and only then does any free its exports. If some rank never
// comes, the exports stay until the process ends.
func (p *peers) close(ctx context.Context, freeOthers func() error) error {
	defer p.teardown.Close()
	var errs []error
	for localIndex, other := range p.ranks {
		if localIndex != p.localIndex {
			errs = append(errs, p.drop(other, p.driver.CloseImport))
		}
	}
	if err := cmp.Or(errs...); err != nil {
		return err
	}
	if err := p.teardown.Run(ctx, &call.Args{Kind: call.Barrier}); err != nil {
		return err
	}
	return errors.Join(p.drop(p.ranks[p.localIndex], p.driver.Free), freeOthers())
}

func (p *peers) drop(what peer, release func(cuda.Ptr) error) (err error) {
	events := what.events[:]
	for _, link := range what.links {
		events = append(events, link[:]...)
	}
	for _, event := range events {
		if event != 0 {
			err = cmp.Or(err, p.driver.DestroyEvent(event))
		}
	}
	for _, base := range what.memory {
		err = cmp.Or(err, release(base))
	}
	return err
}
