package rendezvous

import (
	"context"
	"sync"
	"time"

	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/fault"
)

// tellTimeout is for a rank that is stopped, with a table too large for its socket's buffer.
const tellTimeout = 30 * time.Second

func (r *root) note(v *visit) {
	r.callers, r.expected = append(r.callers, v), max(r.expected, v.hello.Size)
}

func (r *root) tellAll(message any) {
	frame, _ := wire.Encode(message) // once for all; plain data cannot fail
	var telling sync.WaitGroup
	for _, v := range r.callers {
		telling.Go(func() {
			_ = v.conn.SetWriteDeadline(time.Now().Add(tellTimeout))
			_, _ = v.conn.Write(frame) // a rank that is gone is missed at the next turn
		})
	}
	telling.Wait()
}

// refuseAll stays a moment for the ranks that are still on their way, and only
// then tells all: a rank that calls Init again at once must not find this listener.
func (r *root) refuseAll(ctx context.Context, failure *fault.Fault) {
	refusal := welcome{Fault: failure.Remote()}
	ctx, cancel := context.WithTimeout(ctx, courtesy)
	defer cancel()
	for told := 0; 1+told+len(r.callers) < r.expected && failure.Kind != fault.Timeout && ctx.Err() == nil; {
		select {
		case n := <-r.news:
			if n.visit == nil { // out of descriptors: those who wait must make room
				r.tellAll(refusal)
				told, r.callers = told+len(r.callers), nil
			} else if n.card == nil {
				r.note(n.visit)
			}
		case <-ctx.Done():
		}
	}
	r.server.StopListening()
	r.tellAll(refusal)
}
