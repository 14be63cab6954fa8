// Package resize has Shrink and Grow. Both replace a communicator with its successor:
//
//	agree      the ranks decide who is in it, and with what settings (package agreement)
//	set up     it gets its segment and its lanes, as any new communicator does
//	hand over  it takes the old one's place, which is closed (package comm)
//
// A communicator has one agreement, and so one successor, whichever of the two calls each rank makes. A set-up can fail on some
// ranks and succeed on others. So a successor is kept even if its set-up fails, and the next Shrink shrinks that successor.
package resize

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
	"github.com/hiercoll/hiercoll/internal/setup"
	"github.com/hiercoll/hiercoll/internal/step"
)

// A Communicator is what this package needs of a comm.Comm.
type Communicator interface {
	Path() *setup.Path
	Steps() step.Call
	Succession() *Succession
	// Closing reports whether Close has begun.
	Closing() bool
	// Withdraw takes this rank out of the communicator, as Close does: other ranks' calls fail only if they still need this rank.
	Withdraw()
	// NewSuccessor returns a communicator that is not yet set up. SetUp is its first call, and Release frees it.
	NewSuccessor(b setup.Blueprint) Communicator
	SetUp(ctx context.Context, kind call.Kind) error
	Release() error
}

// A Succession holds a communicator's successor until the hand-over.
type Succession struct {
	// Next is the successor, once that is decided. After failed set-ups, it is the successor's successor, and so on.
	Next Communicator

	group   *control.Group  // made before the agreement, so that it exists when a member's control message arrives
	joiners []*control.Peer // of a Grow that has reached the agreement
}

// Release frees a successor that will never be used.
func (s *Succession) Release() error {
	if s.group != nil {
		s.group.Leave()
	}
	if s.Next == nil {
		return nil
	}
	return s.Next.Release()
}

// A resize is one call of Shrink or Grow on a communicator, with its options checked.
type resize struct {
	Communicator
	kind    call.Kind
	options *config.Options
	own     *config.Config
	timeout time.Duration
	after   *failure.Shrink // see control.Terms
}

func newResize(c Communicator, kind call.Kind, options *config.Options) (*resize, error) {
	own, err := c.Path().Settings.ForDup(options)
	if err != nil {
		return nil, fault.New(fault.Invalid, c.Path().Rank, "%w", err)
	}
	r := &resize{Communicator: c, kind: kind, options: options, own: own, timeout: c.Path().Group.Failures.Timeout()}
	if _, isGiven := options.Given[config.Timeout]; isGiven {
		r.timeout = own.Timeout
	}
	return r, nil
}

// An intent is what each rank contributes to the agreement.
type intent struct {
	Grows    bool         `json:",omitempty"`
	Settings config.Given `json:",omitempty"`
}

// A decision is the outcome of the agreement.
type decision struct {
	fates agreement.Fates
	// grows says that all ranks were present and had called Grow. Otherwise the result is a Shrink, and no rank joins.
	grows    bool
	settings []config.Given // by rank
}

// agree runs the agreement of from, which is r's communicator or a successor of it. It gives up when check returns an error.
func (r *resize) agree(from Communicator, check func() error) (*decision, error) {
	path, s := from.Path(), from.Succession()
	if s.group == nil {
		s.group = path.Job.Plane.NewGroup(path.Group.SuccessorID())
	}
	note, _ := json.Marshal(intent{r.kind == call.Grow, r.own.Changes(r.options)}) // plain data cannot fail
	p, err := path.Group.Agree(control.Terms{Note: string(note), Timeout: r.timeout, Excluded: r.options.Excluded, After: r.after, Check: check, Woken: r.Steps().Woken()})
	if err != nil {
		return nil, err
	}
	d := &decision{fates: p.Fates, grows: len(p.Fates.Ranks(agreement.Present)) == path.Size(), settings: make([]config.Given, path.Size())}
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

// succeed makes from's successor, and stores it as r's Next. If the ranks' options conflict, it keeps the old settings and returns an error.
func (r *resize) succeed(from Communicator, d *decision) error {
	path, s := from.Path(), from.Succession()
	b := path.Inherit(s.group)
	b.IDs, b.Members = path.Subset(d.fates.Ranks(agreement.Present))
	b.Group.Epoch, b.IsWorld, b.UserLog, s.group = path.Group.Epoch+1, path.IsWorld, cmp.Or(r.options.Logger, b.UserLog), nil
	if d.grows {
		for _, peer := range s.joiners {
			b.IDs = append(b.IDs, peer.ID)
		}
	}
	if b.IsWorld { // recompute which ranks are oversubscribed
		b.Members = control.Members(b.Job.Plane.Peers(b.IDs))
	}
	changes := maps.Clone(r.options.Given)
	maps.DeleteFunc(changes, func(name string, _ config.Entry) bool { return config.Find(name).Scope == config.JobWide })
	agreed, err := config.Agree(d.settings)
	if err == nil {
		maps.Copy(agreed, changes)
		if b.Settings, err = path.Settings.With(agreed); err != nil {
			b.Settings, err = path.Settings, fault.New(fault.Invalid, path.Rank, "%w", err)
		}
	}
	r.Succession().Next = from.NewSuccessor(b)
	return err
}

// setUpSuccessor sets up Next, and ends early if the old communicator is closed. Its error uses the old communicator's rank numbers.
func (r *resize) setUpSuccessor(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		for ctx.Err() == nil && !r.Closing() {
			select {
			case <-r.Steps().Woken():
			case <-ctx.Done():
			}
		}
		cancel()
	}()
	next := r.Succession().Next
	err := next.SetUp(ctx, r.kind)
	if err == nil {
		return nil
	}
	ranks := make([]int, next.Path().Size())
	for rank, id := range next.Path().IDs {
		ranks[rank] = slices.Index(r.Path().IDs, id) // a new rank has none
	}
	return fault.Renumber(err, ranks)
}

// LogHandOver logs, on rank 0, which ranks a Shrink or Grow has removed and added.
func LogHandOver(kind call.Kind, old, next *setup.Path) {
	if next.Rank == 0 {
		next.Log.Info(kind.String(), zap.Int("ranks", next.Size()), zap.Int("nodes", len(next.Layout.Nodes)),
			zap.Ints("IDs left out", without(old.IDs, next.IDs)), zap.Ints("IDs admitted", without(next.IDs, old.IDs)), zap.Int64("control messages since Init", next.Job.Plane.Sent()))
	}
}

func without(ids, others []int) []int {
	others = slices.Sorted(slices.Values(others))
	return slices.DeleteFunc(slices.Clone(ids), func(id int) bool { _, found := slices.BinarySearch(others, id); return found })
}
