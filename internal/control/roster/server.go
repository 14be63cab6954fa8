package roster

import (
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// lastStateTime is how long Forget waits for a connection that a forked child holds open.
const lastStateTime = 500 * time.Millisecond

// Ends is the launcher's report that some ranks have ended.
type Ends struct {
	Job string
	// Epoch is that of the job's latest world. A rank of an earlier world was left out, and is not told: it might go on as the sole survivor.
	Epoch int
	IDs   []int
}

// A Server is the launcher's end on one host. A nil Server does nothing.
type Server struct {
	server *wire.Server

	mu        sync.Mutex
	changed   *sync.Cond
	processes map[int]*Process
	started   int
	ends      Ends
}

// A Process is a process that the launcher has started. A nil Process does nothing.
type Process struct {
	server *Server
	number int
	report func(State)

	// Under the server's lock.
	open      int // connections
	hasJoined bool
	// unreported queues the states for report, which can block if nothing reads the launcher's output.
	unreported []State
}

// Listen starts a Server for the ranks that know the token.
func Listen(token string) (*Server, error) {
	server, err := wire.Listen("@hiercoll-" + rand.Text())
	if err != nil {
		return nil, err
	}
	s := &Server{server: server, processes: map[int]*Process{}}
	s.changed = sync.NewCond(&s.mu)
	wire.Serve(server, keyOf(token), s.serve, func(error) {}) // the rank then goes on without the roster
	return s, nil
}

// Close hangs up on all ranks.
func (s *Server) Close() {
	if s != nil {
		s.server.Close()
	}
}

func (s *Server) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
	s.changed.Broadcast()
}

// Expect registers a process that is about to start, and returns its environment entry. The Server calls report with each state, in order.
func (s *Server) Expect(report func(State)) (p *Process, variable string) {
	if s == nil {
		return nil, Variable + "="
	}
	s.update(func() {
		s.started++
		p = &Process{server: s, number: s.started, report: report}
		s.processes[p.number] = p
	})
	return p, fmt.Sprintf("%s=%v %d", Variable, s.server.Addr(), p.number)
}

// Forget is called after the process exits. It waits until its last state is reported, and returns whether it ever joined the roster.
func (p *Process) Forget() (hasJoined bool) {
	if p == nil {
		return false
	}
	s, isLate := p.server, false
	defer wait.AfterFunc(lastStateTime, func() { s.update(func() { isLate = true }) })()
	s.update(func() {
		for p.open > 0 && !isLate || len(p.unreported) > 0 {
			s.changed.Wait()
		}
		delete(s.processes, p.number)
		hasJoined = p.hasJoined
	})
	return hasJoined
}

// Tell forwards ends to the ranks that are in Shrink now, and to those that call it later.
func (s *Server) Tell(ends Ends) {
	if s == nil {
		return
	}
	s.update(func() {
		if ends.Job == s.ends.Job {
			ends.IDs = append(s.ends.IDs, ends.IDs...)
		}
		s.ends = ends
	})
}

func (s *Server) serve(ctx context.Context, conn net.Conn, number int) {
	var p *Process
	s.update(func() {
		if p = s.processes[number]; p != nil {
			p.open++
			p.hasJoined = true
		}
	})
	var state State
	var telling sync.WaitGroup
	defer telling.Wait()
	defer conn.Close()
	if p == nil {
		return
	}
	telling.Go(func() { s.tellEnds(conn, &state) })
	_ = wire.Within(ctx, conn, func() error { // any error means that the rank has ended
		for {
			var next State
			if err := wire.Read(conn, wire.MaxFrame, &next); err != nil {
				return err
			}
			s.update(func() {
				state = next
				p.queue(state)
			})
		}
	})
	s.update(func() {
		state.HasEnded = true
		p.queue(state)
		p.open--
	})
}

// queue runs under the lock. It drops a state that comes after Forget, when another process may have taken this one's place.
func (p *Process) queue(state State) {
	if p.server.processes[p.number] != p || state.Job == "" {
		return
	}
	if p.unreported = append(p.unreported, state); len(p.unreported) > 1 {
		return
	}
	go func() {
		for hasMore := true; hasMore; {
			p.report(state)
			p.server.update(func() {
				p.unreported = p.unreported[1:]
				if hasMore = len(p.unreported) > 0; hasMore {
					state = p.unreported[0]
				}
			})
		}
	}()
}

func (s *Server) tellEnds(conn net.Conn, state *State) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for told := 0; !state.HasEnded; {
		if !state.IsShrinking || state.Job != s.ends.Job || state.Epoch < s.ends.Epoch || told >= len(s.ends.IDs) {
			s.changed.Wait()
			continue
		}
		ids := s.ends.IDs[told:]
		told += len(ids)
		s.mu.Unlock()
		_ = wire.Write(conn, ids) // the reader sees the connection's end
		s.mu.Lock()
	}
}
