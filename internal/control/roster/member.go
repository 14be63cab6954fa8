// Package roster keeps `hiercoll run --min-ranks` and its ranks informed of each other, over a Unix socket on each host.
//
// An exit status cannot say whether a rank has finished the job or left it. So each rank tells the launcher which world it is in.
// In return the launcher tells the ranks in Shrink which ranks have ended, since a refused TCP connection does not prove that.
package roster

import (
	"context"
	"net"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// Variable gives a rank the socket's address and, after a space, the number by which the Server knows its process.
const Variable = "HIERCOLL_ROSTER"

// joinTime is how long a rank waits for a stopped launcher, before it goes on without the roster.
const joinTime = 10 * time.Second

// A State is what a rank tells the launcher about itself.
type State struct {
	// Job differs with each Init.
	Job string
	ID  int
	// Epoch counts the Shrinks and Grows that led to the rank's world, which has Size ranks. Until Init is done, Size is 0.
	Epoch, Size int
	// IsShrinking says that it has called Shrink on that world.
	IsShrinking bool
	// Blames is the ID of the culprit of the rank's last failed call in that world, or fault.NoRank.
	Blames int
	// HasEnded says that it has closed its world, or died. The Server sets it.
	HasEnded bool
}

func keyOf(token string) wire.Credential { return wire.Credential{Key: wire.Key(token)}.For("roster") }

// A Member is a rank's connection to the launcher. A nil Member does nothing.
type Member struct {
	conn    net.Conn
	reading sync.WaitGroup

	mu    sync.Mutex
	state State
}

// Join returns nil if no launcher keeps a roster, or if it cannot be reached, as from another network namespace.
// Otherwise the Member calls ended, on a goroutine of its own, with the IDs of ranks that the launcher knows have ended.
func Join(ctx context.Context, job string, id int, ended func(ids []int)) *Member {
	address, number, _ := strings.Cut(os.Getenv(Variable), " ")
	process, err := strconv.Atoi(number)
	if err != nil || !strings.HasPrefix(address, "@") {
		return nil
	}
	ctx, cancel := wait.WithTimeout(ctx, joinTime)
	defer cancel()
	conn, err := wire.Dial(ctx, address, keyOf(os.Getenv(config.Token)), process)
	if err != nil {
		return nil
	}
	m := &Member{conn: conn}
	m.update(func(s *State) { *s = State{Job: job, ID: id, Blames: fault.NoRank} })
	m.reading.Go(func() {
		for ids := []int(nil); wire.Read(conn, wire.MaxTable, &ids) == nil; {
			ended(ids)
		}
	})
	return m
}

func (m *Member) update(change func(*State)) {
	if m == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	before := m.state
	if change(&m.state); m.state != before {
		_ = wire.Write(m.conn, m.state) // if the launcher has died, its ranks are killed too
	}
}

// Enter says that the rank has a new world.
func (m *Member) Enter(epoch, size int) {
	m.update(func(s *State) { s.Epoch, s.Size, s.IsShrinking, s.Blames = epoch, size, false, fault.NoRank })
}

// BeginShrink tells the launcher that the rank has called Shrink on its world.
func (m *Member) BeginShrink() { m.update(func(s *State) { s.IsShrinking = true }) }

// Blame tells the launcher the culprit of a failed call.
func (m *Member) Blame(id int) { m.update(func(s *State) { s.Blames = id }) }

// Close disconnects, which tells the launcher that the rank has closed its world.
func (m *Member) Close() {
	if m != nil {
		_ = m.conn.Close()
		m.reading.Wait()
	}
}
