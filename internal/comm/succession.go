package comm

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/control/agreement"
	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/fault"
)

// Shrink and Grow both replace a communicator with its successor:
//
//	agree      the ranks decide who is in it, and with what settings (package agreement)
//	set up     it gets its segment and its lanes, as any new communicator does
//	hand over  it takes the old one's place, which is closed
//
// A communicator has one agreement, and so one successor, whichever of the two calls each rank makes. A set-up
// can fail on some ranks and succeed on others. So the successor stands even then, and the next Shrink is one of the successor.

// A succession is what a communicator holds of its successor, until it hands over.
type succession struct {
	group   *control.Group  // made before the agreement, so that no member's message finds it missing
	joiners []*control.Peer // of a Grow that has reached the agreement
	comm    *Comm           // once decided; it has taken over a group, and may be several successors on
}

func (s *succession) release() error {
	if s.group != nil {
		s.group.Leave()
	}
	if s.comm == nil {
		return nil
	}
	return s.comm.release()
}

// An intent is what a rank brings to the agreement.
type intent struct {
	Grows    bool         `json:",omitempty"`
	Settings config.Given `json:",omitempty"`
}

// A resize is one call of Shrink or Grow, with its options checked.
type resize struct {
	kind    call.Kind
	options *config.Options
	own     *config.Config
	timeout time.Duration
	after   *failure.Shrink // see control.Terms
	woken   <-chan struct{} // likewise
}

func (c *Comm) newResize(kind call.Kind, options *config.Options) (*resize, error) {
	own, err := c.settings.ForDup(options)
	if err != nil {
		return nil, c.Invalid(err)
	}
	r := &resize{kind: kind, options: options, own: own, timeout: c.Failures().Timeout(), woken: c.monitor.woken}
	if _, isGiven := options.Given[config.Timeout]; isGiven {
		r.timeout = own.Timeout
	}
	return r, nil
}

// A decision is the outcome of the agreement.
type decision struct {
	fates agreement.Fates
	// grows says that all ranks were there, and in Grow. Otherwise it is a Shrink, and no rank joins.
	grows    bool
	settings []config.Given // by rank
}

func (c *Comm) agree(r *resize, check func() error) (*decision, error) {
	if c.next.group == nil {
		c.next.group = c.job.Plane.NewGroup(c.group.SuccessorID())
	}
	note, _ := json.Marshal(intent{r.kind == call.Grow, r.own.Changes(r.options)}) // plain data cannot fail
	p, err := c.group.Agree(control.Terms{Note: string(note), Timeout: r.timeout, Excluded: r.options.Excluded, After: r.after, Check: check, Woken: r.woken})
	if err != nil {
		return nil, err
	}
	d := &decision{fates: p.Fates, grows: len(p.Fates.Ranks(agreement.Present)) == c.Size(), settings: make([]config.Given, c.Size())}
	intents := make([]intent, len(p.Notes))
	for i, note := range p.Notes {
		_ = json.Unmarshal([]byte(note.Text), &intents[i]) // it was written above
		d.grows = d.grows && intents[i].Grows
	}
	for i, note := range p.Notes {
		if intents[i].Grows == d.grows {
			d.settings[note.Rank] = intents[i].Settings
		}
	}
	return d, nil
}

// succeed makes the successor, which is not yet set up. If the ranks' options conflict, it has the old settings, beside the error.
func (c *Comm) succeed(r *resize, d *decision) (*Comm, error) {
	ids, members := c.subset(d.fates.Ranks(agreement.Present))
	if d.grows {
		for _, peer := range c.next.joiners {
			ids = append(ids, peer.ID)
		}
	}
	if c.isWorld { // its machines may have more ranks than CPUs now, or no longer
		members = control.Members(c.job.Plane.Peers(ids))
	}
	changes, settings := maps.Clone(r.options.Given), c.settings
	maps.DeleteFunc(changes, func(name string, _ config.Entry) bool { return config.Find(name).Scope == config.JobWide })
	agreed, err := config.Agree(d.settings)
	if err == nil {
		maps.Copy(agreed, changes)
		if settings, err = c.settings.With(agreed); err != nil {
			settings, err = c.settings, c.Invalid(err)
		}
	}
	group := c.next.group
	c.next.group, group.Epoch = nil, c.group.Epoch+1
	next := c.job.newComm(group, ids, members, settings, cmp.Or(r.options.Logger, c.observer.userLog))
	next.front, next.isWorld = c.front, c.isWorld
	next.naming.lineage = c.naming.lineage
	next.naming.given.Store(c.naming.given.Load())
	return next, err
}

// setUpSuccessor returns an error in c's own ranks.
func (c *Comm) setUpSuccessor(ctx context.Context, kind call.Kind) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		for ctx.Err() == nil && !c.Closing() {
			select {
			case <-c.monitor.woken:
			case <-ctx.Done():
			}
		}
		cancel()
	}()
	next := c.next.comm
	err := next.Do(ctx, kind, func() error { return next.connectAlone(nil) })
	if err == nil {
		return nil
	}
	next.group.SpreadFailure()
	ranks := make([]int, next.Size())
	for rank, id := range next.ids {
		ranks[rank] = slices.Index(c.ids, id) // a new rank has none
	}
	return fault.Renumber(err, ranks)
}

// handOver closes c, and returns its successor. It comes after the call, as Close does.
func (c *Comm) handOver(kind call.Kind) (next *Comm, err error) {
	err = fault.ErrClosed // if Close comes first, it releases the successor too
	c.closeOnce.Do(func() {
		if c.isWorld {
			c.job.setWorld(c.next.comm)
			err = nil
		} else {
			err = c.job.adopt(c.next.comm)
		}
		c.job.forget(c)
		if err == nil {
			next, c.next.comm = c.next.comm, nil
		}
		if released := c.release(); released != nil {
			c.Log().Warn("the old communicator's memory could not be released", zap.Error(released))
		}
	})
	if err == nil && next.rank == 0 {
		next.Log().Info(kind.String(), zap.Int("ranks", next.Size()), zap.Int("nodes", len(next.layout.Nodes)),
			zap.Ints("IDs left out", c.idsNotIn(next)), zap.Ints("IDs admitted", next.idsNotIn(c)))
	}
	return next, fault.InCall(c.front, kind, err)
}

func (c *Comm) idsNotIn(other *Comm) []int {
	theirs := slices.Sorted(slices.Values(other.ids))
	return slices.DeleteFunc(c.IDs(), func(id int) bool { _, found := slices.BinarySearch(theirs, id); return found })
}
