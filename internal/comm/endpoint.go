package comm

import (
	"sync"
	"sync/atomic"

	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/p2p"
	"github.com/hiercoll/hiercoll/internal/setup"
)

// messages holds a communicator's point-to-point endpoint, which is opened on first use.
type messages struct {
	path     *setup.Path
	endpoint atomic.Pointer[p2p.Endpoint]

	mu       sync.Mutex
	stopped  bool
	released sync.Once
}

// open returns the endpoint, or nil if the communicator has been closed without one.
func (m *messages) open() *p2p.Endpoint {
	if e := m.endpoint.Load(); e != nil {
		return e
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.stopped && m.endpoint.Load() == nil {
		m.endpoint.Store(m.path.OpenEndpoint())
	}
	return m.endpoint.Load()
}

// wake tells the endpoint to check for failures and connect requests. It opens the endpoint if another rank has asked to connect.
func (m *messages) wake() {
	if m.path.Group.UsesMessages() || m.endpoint.Load() != nil {
		if e := m.open(); e != nil {
			e.Wake()
		}
	}
}

// stop fails the messages in progress. Their links stay open until release, so that peers learn the reason before they see a link close.
func (m *messages) stop() {
	m.mu.Lock()
	m.stopped = true
	m.mu.Unlock()
	if e := m.endpoint.Load(); e != nil {
		e.Stop(fault.ErrClosed)
	}
}

func (m *messages) release() {
	if e := m.endpoint.Load(); e != nil {
		m.released.Do(e.Release)
	}
}
