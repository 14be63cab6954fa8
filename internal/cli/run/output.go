package run

import (
	"bufio"
	"bytes"
	"io"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// maxLine is the longest line that stays whole. A longer one passes in pieces.
	maxLine = 1 << 20
	// lingerTime is how long output is awaited from what a rank leaves behind.
	lingerTime = time.Second
)

// An output is the two streams of a process.
type output struct {
	pipes, ends [2]*os.File
	exited      atomic.Bool
	drained     chan struct{}
}

// capture passes cmd's output to emit, in whole lines.
func capture(cmd *exec.Cmd, emit func(lines []byte, stderr bool)) (o *output, err error) {
	o = &output{drained: make(chan struct{})}
	for i := range o.pipes {
		if o.pipes[i], o.ends[i], err = os.Pipe(); err != nil {
			_, _ = o.pipes[0].Close(), o.ends[0].Close()
			return nil, err
		}
	}
	cmd.Stdout, cmd.Stderr = o.ends[0], o.ends[1]
	go func() {
		var readers sync.WaitGroup
		for i, pipe := range o.pipes {
			readers.Go(func() {
				defer pipe.Close()
				eachLines(&lingerReader{pipe: pipe, exited: &o.exited}, func(lines []byte) { emit(lines, i == 1) })
			})
		}
		readers.Wait()
		close(o.drained)
	}()
	return o, nil
}

// started gives up this process's copies of the pipes' writing ends.
func (o *output) started() { _, _ = o.ends[0].Close(), o.ends[1].Close() }

// wait returns once the process's output has passed, even if a daemon of its keeps the pipes open.
func (o *output) wait() {
	o.exited.Store(true)
	for _, pipe := range o.pipes {
		_ = pipe.SetReadDeadline(time.Now().Add(lingerTime)) // it may be closed already
	}
	<-o.drained
}

// A lingerReader ends lingerTime after its process. Only time spent reading
// counts, so a slow terminal loses nothing.
type lingerReader struct {
	pipe   *os.File
	exited *atomic.Bool
	spent  time.Duration
}

func (r *lingerReader) Read(b []byte) (int, error) {
	if r.exited.Load() {
		began := time.Now()
		_ = r.pipe.SetReadDeadline(began.Add(lingerTime - r.spent))
		defer func() { r.spent += time.Since(began) }()
	}
	return r.pipe.Read(b)
}

func eachLines(r io.Reader, emit func(lines []byte)) {
	scanner := bufio.NewScanner(r)
	scanner.Buffer(nil, 2*maxLine)
	scanner.Split(func(data []byte, atEOF bool) (int, []byte, error) {
		end := bytes.LastIndexAny(data, "\r\n") + 1 // a progress bar ends its lines with \r
		switch {
		case end > 0:
			return end, bytes.Clone(data[:end]), nil
		case len(data) >= maxLine:
			return len(data), bytes.Clone(data), nil
		case atEOF && len(data) > 0:
			return len(data), append(bytes.Clone(data), '\n'), nil
		}
		return 0, nil, nil
	})
	for scanner.Scan() {
		emit(scanner.Bytes())
	}
}
