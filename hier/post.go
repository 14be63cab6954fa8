package hier

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/inter/tcp"
	"github.com/hiercoll/hiercoll/inter/verbs"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/p2p"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// mailSocket numbers the sockets of messages, above those of every lane.
const mailSocket = 4 * flatSocket

// The notes of a knock. A rank can be knocked at before it knows which transport its new communicator has.
const (
	overTCP uint64 = iota
	overVerbs
)

// A post holds a communicator's office, once a message has needed one.
type post struct {
	office atomic.Pointer[p2p.Endpoint]

	mu     sync.Mutex
	closed bool
	ports  []verbs.Port // the office's own, once it has looked
}

// office returns the communicator's office, or nil if it has been closed without one.
func (c *Comm) office() *p2p.Endpoint {
	if o := c.post.office.Load(); o != nil {
		return o
	}
	c.post.mu.Lock()
	defer c.post.mu.Unlock()
	if !c.post.closed && c.post.office.Load() == nil {
		setup := p2p.Setup{
			Group: c.group, Rank: c.rank, NodeOf: sharers(c.members, c.settings.SHM), Dial: c.dial, Timeout: c.settings.Timeout, Log: c.log,
			Waiter: wait.Waiter{Goroutines: c.waiter.Goroutines},
		}
		setup.Waiter.Backoff.UnderQuota = c.job.rationed
		c.post.office.Store(p2p.Open(setup))
	}
	return c.post.office.Load()
}

// wakeOffice passes on the control plane's news, which may be that another rank has a message.
func (c *Comm) wakeOffice() {
	if c.group.UsesMessages() || c.post.office.Load() != nil {
		if o := c.office(); o != nil {
			o.Wake()
		}
	}
}

// stopOffice ends the messages under way, and returns what closes their links.
func (c *Comm) stopOffice() (release func()) {
	c.post.mu.Lock()
	c.post.closed = true
	c.post.mu.Unlock()
	o := c.post.office.Load()
	if o == nil {
		return func() {}
	}
	o.Stop(errClosing)
	return o.Release
}

func (c *Comm) note() uint64 {
	if c.network.wantsVerbs {
		return overVerbs
	}
	return overTCP
}

// dial returns the Transport of one link, since each has a send and a receive of its own under way.
func (c *Comm) dial(note uint64) (_ inter.Transport, err error) {
	if note == overTCP {
		return tcp.New(c.group, mailSocket), nil
	}
	if c.post.ports == nil {
		if c.post.ports, err = verbs.Find(c.settings.Iface); err != nil {
			return nil, err
		}
	}
	port := verbs.Nearest(c.post.ports, c.members[c.rank].NUMA, c.localRank)
	transports, err := verbs.Open(c.group, []verbs.Lane{{Port: port, Socket: mailSocket, Peers: 1, NoInbox: true}}, c.log)
	if err != nil {
		return nil, err
	}
	return transports[0], nil
}

// swap carries out some messages, and returns when all are done.
func (c *Comm) swap(ctx context.Context, parts ...p2p.Op) error {
	o := c.office()
	if o == nil {
		return errClosing
	}
	return o.Do(ctx, c.note(), parts...)
}

// messageError is the error that a message's call returns.
func messageError(kind call.Kind, err error) error {
	if err == nil {
		return nil
	}
	if f, ok := errors.AsType[*fault.Fault](err); ok {
		return callError(kind, f)
	}
	return closedError(kind)
}
