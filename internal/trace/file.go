// Package trace records calls in the Trace Event format, which Perfetto opens.
//
// All ranks append to one file under a lock, and leave it valid JSON each time.
// A goroutine of its own does all that, so a stopped rank that holds the lock, or a slow disk, holds up no call.
package trace

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/wait"
)

const (
	// A rank writes its events once it has flushBytes of them, or the oldest is flushAfter old.
	flushAfter = 200 * time.Millisecond
	flushBytes = 256 << 10
	// maxPendingBytes bounds the events that wait for the lock or the disk. Past it the trace ends.
	maxPendingBytes = 64 << 20
	// A failed call waits failureFlush for its events to be written, and Close closeFlush.
	failureFlush = 500 * time.Millisecond
	closeFlush   = 10 * time.Second
	lockPause    = time.Millisecond
	opening      = `{"hiercollJob":`
	closing      = "\n]}\n"
)

type event struct {
	Name     string         `json:"name"`
	Phase    string         `json:"ph"`
	Process  int            `json:"pid"`
	Thread   int            `json:"tid"`
	Start    json.Number    `json:"ts,omitempty"`
	Duration json.Number    `json:"dur,omitempty"`
	Args     map[string]any `json:"args,omitempty"`
}

// A File is one rank's end of the trace. A nil File records nothing.
type File struct {
	file   *os.File // the writing goroutine's alone
	rank   int
	labels *fault.Labels

	lifetime context.Context
	end      context.CancelFunc
	flushes  chan chan error // each asks for a write, and gets the first error so far
	done     chan struct{}

	mu      sync.Mutex
	pending []byte
	tracks  int
	err     error
}

// Open joins the trace of a job, and replaces that of any other.
func Open(ctx context.Context, path, job string, rank int, description string, labels *fault.Labels) (*File, error) {
	f := &File{rank: labels.Rank(rank), labels: labels, flushes: make(chan chan error, 1), done: make(chan struct{})}
	if labels != nil { // the process's other groups write to the same file
		job, f.tracks = labels.Job, labels.Number
	}
	f.lifetime, f.end = context.WithCancel(context.Background())
	opened := make(chan error, 1)
	go f.run(path, job, opened)
	var err error
	select {
	case err = <-opened:
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		f.end()
		return nil, err
	}
	f.add(event{Name: "process_name", Phase: "M", Args: map[string]any{"name": fmt.Sprintf("rank %d (%s)", f.rank, description)}})
	return f, nil
}

// run is the writing goroutine.
func (f *File) run(path, job string, opened chan<- error) {
	defer close(f.done)
	var err error
	if f.file, err = os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o666); err != nil {
		opened <- fmt.Errorf("%w; name a file in a folder that can be written", err)
		return
	}
	defer f.file.Close()
	opened <- f.withLock(func() error { return f.claim(job) })
	for {
		select {
		case written := <-f.flushes:
			written <- f.write()
		case <-f.lifetime.Done():
			return
		}
	}
}

func (f *File) withLock(use func() error) error {
	for pause := lockPause; f.lifetime.Err() == nil; pause = min(2*pause, 20*lockPause) {
		if locked, err := sys.TryLock(f.file); err != nil {
			return err
		} else if locked {
			return errors.Join(use(), sys.Unlock(f.file))
		}
		time.Sleep(pause)
	}
	return f.lifetime.Err()
}

func (f *File) claim(job string) error {
	head := fmt.Appendf(nil, `%s%q,"traceEvents":[`+"\n"+`{"name":"process_sort_index","ph":"M","pid":1,"args":{"sort_index":0}}`, opening, job)
	found := make([]byte, len(head))
	n, err := f.file.ReadAt(found, 0)
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return err
	case bytes.Equal(found, head):
		return nil
	case n > 0 && !bytes.HasPrefix(found, []byte(opening)):
		return fmt.Errorf("%s exists and is not a trace, so it is left alone; name another file", f.file.Name())
	}
	if err := f.file.Truncate(0); err != nil {
		return err
	}
	_, err = f.file.WriteAt(append(head, closing...), 0)
	return err
}

func (f *File) add(events ...event) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.err == nil && len(f.pending) > maxPendingBytes {
		f.err, f.pending = errors.New("the file did not take the events as fast as they came, so the later ones are missing"), nil
	}
	if f.err != nil {
		return
	}
	before := len(f.pending)
	for _, e := range events {
		e.Process = f.rank + 1     // Perfetto takes process 0 for the kernel
		text, _ := json.Marshal(e) // plain data cannot fail
		f.pending = append(append(f.pending, ",\n"...), text...)
	}
	if before < flushBytes && len(f.pending) >= flushBytes {
		f.flushSoon()
	} else if before == 0 {
		time.AfterFunc(flushAfter, f.flushSoon)
	}
}

func (f *File) flushSoon() {
	select {
	case f.flushes <- make(chan error, 1):
	default: // a write is due already
	}
}

// flush returns once the events so far are written, or limit has passed.
func (f *File) flush(limit time.Duration) error {
	ctx, cancel := wait.WithTimeout(f.lifetime, limit)
	defer cancel()
	written := make(chan error, 1)
	for flushes := f.flushes; ; {
		select {
		case flushes <- written:
			flushes = nil
		case err := <-written:
			return err
		case <-ctx.Done():
			return fmt.Errorf("after %v the last events are not written: %w; a stopped rank may hold the file's lock", limit, fault.ErrTimeout)
		}
	}
}

func (f *File) write() error {
	f.mu.Lock()
	events, err := f.pending, f.err
	f.pending = nil
	f.mu.Unlock()
	if err == nil && len(events) > 0 {
		err = f.withLock(func() error { return f.append(events) })
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.err = cmp.Or(f.err, err)
	return f.err
}

// append puts events in place of the closing brackets, and those after them. If the disk is full, it leaves the file as it was.
func (f *File) append(events []byte) error {
	info, err := f.file.Stat()
	if err != nil {
		return err
	}
	at := info.Size() - int64(len(closing))
	if _, err = f.file.WriteAt(append(events, closing...), at); err != nil {
		_ = f.file.Truncate(info.Size()) // the first error says more
		_, _ = f.file.WriteAt([]byte(closing), at)
	}
	return sys.NameLimit(err)
}

// Close writes what is left, and returns the first error in writing. It waits no longer than timeout, unless that is 0.
func (f *File) Close(timeout time.Duration) error {
	if f == nil {
		return nil
	}
	err := f.flush(min(closeFlush, cmp.Or(timeout, closeFlush)))
	f.end()
	if err != nil {
		return fmt.Errorf("writing the trace: %w", err)
	}
	<-f.done
	return nil
}
