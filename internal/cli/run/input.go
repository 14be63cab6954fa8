package run

import (
	"errors"
	"io"
	"os"
	"syscall"
	"time"

	"golang.org/x/term"

	"github.com/hiercoll/hiercoll/internal/sys"
)

// foregroundPoll is how often a job in the background checks whether it has its terminal back.
const foregroundPoll = 200 * time.Millisecond

// relayTerminal returns rank 0's input. Only the foreground process group may read a
// terminal, and each rank has a group of its own, so a terminal is relayed through a pipe.
func relayTerminal(in *os.File) (*os.File, error) {
	sys.IgnoreTerminalStops()
	if in == nil || !term.IsTerminal(int(in.Fd())) {
		return in, nil
	}
	relayed, typed, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	go func() {
		defer typed.Close()
		for {
			if _, err := io.Copy(typed, in); !errors.Is(err, syscall.EIO) {
				return
			}
			time.Sleep(foregroundPoll)
		}
	}()
	return relayed, nil
}

// An input is a piece of the launcher's input, on its way to a rank 0 that is under an agent. An empty one is the end.
// The next is sent only once the rank has taken this, so a rank that reads nothing holds up no other command.
type input struct{ Data []byte }

const inputBytes = 256 << 10

// An inputRelay hands the launcher's input to one attempt after another. What rank 0 has not read is left for the next, as a pipe would leave it.
type inputRelay struct {
	fresh chan input
	// kept is what rank 0 is not known to have read. This attempt has been sent its first bytes, and had read some before those.
	kept []byte
	sent int
	read int64
}

// next returns a channel that will have the next piece, which the caller must pass to noteSent.
func (r *inputRelay) next(stdin *os.File) <-chan input {
	if r.sent < len(r.kept) {
		again := make(chan input, 1)
		again <- input{r.kept[r.sent:]}
		return again
	}
	if r.fresh == nil {
		r.fresh = make(chan input)
		go func() {
			defer close(r.fresh)
			for stdin != nil {
				data := make([]byte, inputBytes)
				n, err := stdin.Read(data)
				if err != nil {
					return
				}
				r.fresh <- input{data[:n]}
			}
		}()
	}
	return r.fresh
}

func (r *inputRelay) noteSent(in input) {
	if r.sent == len(r.kept) {
		r.kept = append(r.kept, in.Data...)
	}
	r.sent = len(r.kept)
}

// noteRead is told how many bytes this attempt's rank 0 has read in all.
func (r *inputRelay) noteRead(total int64) {
	more := int(total - r.read)
	r.kept, r.sent, r.read = r.kept[more:], r.sent-more, total
}

func (r *inputRelay) restart() { r.sent, r.read = 0, 0 }

// An inputPipe is rank 0's input under an agent.
type inputPipe struct {
	stdin, feed *os.File
	pieces      chan input
	written     int64
	stop, done  chan struct{}
}

// newInputPipe sends an event before each piece that it takes.
func newInputPipe(events chan<- event) (p *inputPipe, err error) {
	p = &inputPipe{pieces: make(chan input, 1), stop: make(chan struct{}), done: make(chan struct{})}
	if p.stdin, p.feed, err = os.Pipe(); err != nil {
		return nil, err
	}
	go func() {
		defer close(p.done)
		defer p.feed.Close()
		for p.writePiece(events) {
		}
	}()
	return p, nil
}

func (p *inputPipe) writePiece(events chan<- event) (goesOn bool) {
	select {
	case events <- event{WantsInput: true, InputRead: p.read()}:
	case <-p.stop:
		return false
	}
	select {
	case in := <-p.pieces:
		n, err := p.feed.Write(in.Data)
		p.written += int64(n)
		return n > 0 && err == nil
	case <-p.stop:
		return false
	}
}

func (p *inputPipe) read() *int64 {
	unread, _ := sys.Unread(p.stdin) // it fails only on a closed file
	return new(p.written - int64(unread))
}

// close returns how much rank 0 has read.
func (p *inputPipe) close() *int64 {
	close(p.stop)
	_ = p.feed.Close() // that ends a write
	<-p.done
	return p.read()
}
