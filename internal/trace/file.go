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
	"hash/fnv"
	"io"
	"maps"
	"os"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/wait"
)

const (
	// A rank writes its events once it has flushBytes of them, or the oldest is flushAfter old.
	flushAfter = 200 * time.Millisecond
	flushBytes = 256 << 10
	// maxPendingBytes bounds the events that wait for the lock or the disk. Past it the trace ends.
	maxPendingBytes = 64 << 20
	// maxFileBytes bounds the file, for all ranks and attempts together. A call takes about 250 bytes on each rank, and more with phases.
	maxFileBytes int64 = 4 << 30
	// A failed call waits failureFlush for its events to be written, and Close closeFlush.
	failureFlush = 500 * time.Millisecond
	closeFlush   = 10 * time.Second
	lockPause    = time.Millisecond
	// Perfetto's numbers of processes have 32 bits, which bounds the attempts that one file keeps.
	processesInAttempt = 1 << 18
	maxAttempts        = 1<<13 - 2
	tracksInGroup      = 64 // for the communicators that take a PyTorch group's place
	opening            = `{"hiercollJob":`
	separator          = ",\n" // before each event, and never inside one
	closing            = "\n]}\n"
)

// errFull ends a trace that has reached maxFileBytes. It is no failure of the job.
var errFull = errors.New("the trace is full")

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
	file    *os.File // the writing goroutine's alone
	owner   Owner
	process int // set before Open returns

	lifetime context.Context
	end      context.CancelFunc
	flushes  chan chan error // each asks for a write, and gets the first error so far
	done     chan struct{}

	mu      sync.Mutex
	pending []byte
	tracks  int
	open    map[*Phases]bool
	err     error
}

// An Owner is the rank that writes.
type Owner struct {
	Job string
	// IsRestart says that the trace that is there is that of this job's earlier attempts.
	IsRestart bool
	ID        int
	Process   string
	Labels    *phrase.Labels
	Log       *zap.Logger
}

// Open joins the trace of a job. It adds to that of an earlier attempt, and replaces any other.
func Open(ctx context.Context, path string, owner Owner) (*File, error) {
	f := &File{owner: owner, flushes: make(chan chan error, 1), done: make(chan struct{}), open: map[*Phases]bool{}}
	if labels := owner.Labels; labels != nil { // the process's other groups write to the same file
		f.owner.Job, f.owner.ID, f.tracks = labels.Job, labels.Rank(owner.ID), labels.Number*tracksInGroup
	}
	f.lifetime, f.end = context.WithCancel(context.Background())
	opened := make(chan error, 1)
	go f.run(path, opened)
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
	name := fmt.Sprintf("rank %d (%s)", f.owner.ID, owner.Process)
	if attempt := f.process / processesInAttempt; attempt > 0 {
		name = fmt.Sprintf("restart %d: %s", attempt, name)
	}
	f.add(event{Name: "process_name", Phase: "M", Args: map[string]any{"name": name}})
	return f, nil
}

// run is the writing goroutine.
func (f *File) run(path string, opened chan<- error) {
	defer close(f.done)
	info, err := os.Stat(path)
	if err == nil && !info.Mode().IsRegular() {
		opened <- fmt.Errorf("%s is not a regular file, and all ranks must seek in a trace; name another file", path)
		return
	}
	if f.file, err = os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o666); err != nil {
		opened <- fmt.Errorf("%w; name a file in a folder that can be written", err)
		return
	}
	defer f.file.Close()
	opened <- f.withLock(f.claim)
	for ticks := time.Tick(flushAfter); ; {
		select {
		case <-ticks:
			f.showLongCalls()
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

// claim finds which attempt this is. The file begins with the latest attempt's job and number, in fields of one width.
func (f *File) claim() error {
	const format = opening + `"%016x","attempt":%6d,"traceEvents":[` + "\n" + `{"name":"trace_start","ph":"M","pid":0,"tid":0}`
	hash := fnv.New64a()
	_, _ = hash.Write([]byte(f.owner.Job)) // a hash takes all
	head := func(attempt int) []byte { return fmt.Appendf(nil, format, hash.Sum64(), attempt) }
	found := make([]byte, len(head(0)))
	n, err := f.file.ReadAt(found, 0)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	} else if n > 0 && !bytes.HasPrefix(found, []byte(opening)) {
		return fmt.Errorf("%s exists and is not a trace, so it is left alone; name another file", f.file.Name())
	}
	var job uint64
	attempt := 0
	_, unreadable := fmt.Sscanf(string(found), opening+`"%x","attempt":%d,`, &job, &attempt)
	switch {
	case unreadable == nil && job == hash.Sum64():
		err = nil
	case unreadable == nil && f.owner.IsRestart && attempt < maxAttempts:
		attempt++
		_, err = f.file.WriteAt(head(attempt), 0)
	default:
		if attempt, err = 0, f.file.Truncate(0); err == nil {
			_, err = f.file.WriteAt(append(head(0), closing...), 0)
		}
	}
	f.process = 1 + attempt*processesInAttempt + f.owner.ID // Perfetto takes process 0 for the kernel
	return err
}

// showLongCalls has the calls that are still in progress written, in case they never end.
func (f *File) showLongCalls() {
	f.mu.Lock()
	open := slices.Collect(maps.Keys(f.open))
	f.mu.Unlock()
	for _, p := range open {
		p.showIfLong()
	}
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
		e.Process = f.process
		text, _ := json.Marshal(e) // plain data cannot fail
		f.pending = append(append(f.pending, separator...), text...)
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
	at, room := info.Size()-int64(len(closing)), maxFileBytes-info.Size()
	if room <= 0 {
		return errFull
	}
	fills := int64(len(events)) >= room
	if fills { // spaces take the rest of the room, so that the other ranks find none and only this one warns
		whole := max(0, bytes.LastIndex(events[:room], []byte(separator)))
		events = append(events[:whole], bytes.Repeat([]byte(" "), int(room)-whole)...)
	}
	if _, err = f.file.WriteAt(append(events, closing...), at); err != nil {
		_ = f.file.Truncate(info.Size()) // the first error says more
		_, _ = f.file.WriteAt([]byte(closing), at)
	} else if fills {
		f.owner.Log.Warn(fmt.Sprintf("the trace has reached its limit of %d GiB, so later calls are not recorded; trace a shorter run or fewer ranks", maxFileBytes>>30),
			zap.String("file", f.file.Name()))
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
	if err != nil && !errors.Is(err, errFull) {
		return fmt.Errorf("writing the trace: %w", err)
	}
	<-f.done
	return nil
}
