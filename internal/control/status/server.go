package status

import (
	"context"
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// A client sends nothing. The rank sends one byte at once, to show that it is running, and then the Job as a frame.

const (
	// maxAskers bounds the clients that a rank serves at once. The rank hangs up on any more, and they try again.
	maxAskers = 8
	// askerTime is how long the rank may spend on one client, including the gathering of reports.
	askerTime = 3 * time.Second
	// freshFor is how long an answer is cached, so that many clients cost the job no more than one.
	freshFor = 200 * time.Millisecond
)

// socketPrefix starts the names of this user's ranks in the abstract namespace, which /proc/net/unix lists.
func socketPrefix() string { return fmt.Sprintf("@hiercoll-status-%d-", os.Geteuid()) }

// A Server answers `hiercoll status` for one rank. A nil Server answers nobody.
type Server struct {
	listener *net.UnixListener
	cancel   context.CancelFunc
	running  sync.WaitGroup

	mu       sync.Mutex
	job      *Job
	gathered time.Duration
}

// Serve starts answering with what gather returns. The job's ID is no secret.
func Serve(jobID string, id int, gather func(context.Context) *Job) (*Server, error) {
	if err := sys.Supported(); err != nil { // elsewhere the socket would be a file
		return nil, err
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: fmt.Sprintf("%s%s-%d-%d", socketPrefix(), jobID, id, os.Getpid())})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	s, slots := &Server{listener: listener, cancel: cancel}, make(chan struct{}, maxAskers)
	s.running.Go(func() {
		for ctx.Err() == nil {
			conn, err := listener.AcceptUnix()
			if err != nil {
				_ = wire.Sleep(ctx, freshFor) // the process may be out of descriptors
				continue
			}
			if len(slots) == maxAskers || sys.CheckPeerUser(conn) != nil {
				_ = conn.Close()
				continue
			}
			slots <- struct{}{}
			s.running.Go(func() {
				s.answer(ctx, conn, gather)
				<-slots
			})
		}
	})
	return s, nil
}

func (s *Server) answer(ctx context.Context, conn net.Conn, gather func(context.Context) *Job) {
	defer conn.Close()
	limited, cancel := wait.WithTimeout(ctx, askerTime)
	defer cancel()
	_ = wire.Within(limited, conn, func() error { // the asker reports a failure
		if _, err := conn.Write([]byte{0}); err != nil {
			return err
		}
		return wire.Write(conn, s.latest(ctx, gather))
	})
}

func (s *Server) latest(ctx context.Context, gather func(context.Context) *Job) *Job {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.job == nil || wait.Now()-s.gathered > freshFor {
		s.job = gather(ctx)
		s.gathered = wait.Now()
	}
	return s.job
}

// Close hangs up on all askers.
func (s *Server) Close() {
	if s != nil {
		s.cancel()
		_ = s.listener.Close()
		s.running.Wait()
	}
}
