package rendezvous

import (
	"context"
	"sync"
	"time"

	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/fault"
)

func (r *root) addWaiting(s *session) {
	r.waiting, r.expected = append(r.waiting, s), max(r.expected, s.hello.Size)
}

// replyAll can block on a stopped rank, if the message exceeds its socket's buffer. It gives up soon after ctx ends.
func (r *root) replyAll(ctx context.Context, message any) {
	frame, _ := wire.Encode(message) // once for all; plain data cannot fail
	var writers sync.WaitGroup
	for _, s := range r.waiting {
		writers.Go(func() {
			stop := context.AfterFunc(ctx, func() { _ = s.conn.SetWriteDeadline(time.Now().Add(failureGrace)) })
			defer stop()
			_, _ = s.conn.Write(frame) // a rank that is gone is noticed by the next read
		})
	}
	writers.Wait()
}

// refuseAll sends a failure to all ranks. It first waits briefly for the ranks that have not connected yet, and stops listening
// before it replies: a rank that calls Init again at once must not reach this listener.
func (r *root) refuseAll(ctx context.Context, failure *fault.Fault) {
	refusal := welcome{Fault: failure.Remote()}
	ctx, cancel := context.WithTimeout(ctx, failureGrace)
	defer cancel()
	for answered := 0; 1+answered+len(r.waiting) < r.expected && failure.Kind != fault.Timeout && ctx.Err() == nil; {
		select {
		case e := <-r.events:
			if e.session == nil { // out of descriptors: answer the ranks that wait, so that their connections close
				r.replyAll(ctx, refusal)
				answered, r.waiting = answered+len(r.waiting), nil
			} else if e.card == nil && !e.isDismissed {
				r.addWaiting(e.session)
			}
		case <-ctx.Done():
		}
	}
	r.server.StopListening()
	r.replyAll(ctx, refusal)
}
