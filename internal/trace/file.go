// Package trace records calls in the Trace Event format, which Perfetto opens.
//
// All ranks append to one file under a lock, and leave it valid JSON each time.
package trace

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/hiercoll/hiercoll/internal/sys"
)

const (
	// A rank writes its events once it has flushBytes of them, or the oldest is flushAfter old.
	flushAfter = 200 * time.Millisecond
	flushBytes = 256 << 10
	opening    = `{"hiercollJob":`
	closing    = "\n]}\n"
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
	file *os.File
	rank int

	mu      sync.Mutex
	pending []byte
	timer   *time.Timer
	tracks  int
	err     error
}

// Open joins the trace of a job, and replaces that of any other.
func Open(path, job string, rank int, description string) (*File, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o666)
	if err != nil {
		return nil, fmt.Errorf("%w; name a file in a folder that can be written", err)
	}
	f := &File{file: file, rank: rank}
	if err := sys.WithLock(file, func() error { return f.claim(job) }); err != nil {
		_ = file.Close()
		return nil, err
	}
	f.add(event{Name: "process_name", Phase: "M", Args: map[string]any{"name": fmt.Sprintf("rank %d (%s)", rank, description)}})
	return f, nil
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
	if len(f.pending) == 0 {
		f.timer = time.AfterFunc(flushAfter, f.flush)
	}
	for _, e := range events {
		e.Process = f.rank + 1     // Perfetto takes process 0 for the kernel
		text, _ := json.Marshal(e) // plain data cannot fail
		f.pending = append(append(f.pending, ",\n"...), text...)
	}
	if len(f.pending) >= flushBytes {
		f.write()
	}
}

func (f *File) flush() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.write()
}

func (f *File) write() {
	if f.timer.Stop(); f.err == nil && len(f.pending) > 0 {
		f.err = sys.WithLock(f.file, func() error {
			info, err := f.file.Stat()
			if err == nil {
				_, err = f.file.WriteAt(append(f.pending, closing...), info.Size()-int64(len(closing)))
			}
			return err
		})
	}
	f.pending = f.pending[:0]
}

// Close writes what is left, and returns the first error in writing.
func (f *File) Close() error {
	if f == nil {
		return nil
	}
	f.flush()
	if err := errors.Join(f.err, f.file.Close()); err != nil {
		return fmt.Errorf("writing the trace: %w", err)
	}
	return nil
}
