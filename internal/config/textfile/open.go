package textfile

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"github.com/hiercoll/hiercoll/internal/sys"
)

// Limits on waiting for a file.
const (
	// partnerWait is the time for a program that started with this one to open the other end of a FIFO.
	partnerWait  = 2 * time.Second
	partnerPause = 10 * time.Millisecond
	// linesWait is for settings and hosts, which a command may first have to look up.
	linesWait = 30 * time.Second
	// resultsWait is for results, which may come from a benchmark that is still running or go to a pager.
	resultsWait = 10 * time.Minute
)

// IsPipe reports whether path is a FIFO or a pipe, as from a shell's <(...). What it holds can be read only once.
func IsPipe(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode()&fs.ModeNamedPipe != 0
}

// within returns the outcome of work on a file, or an error after limit. Work on a pipe
// or a terminal then ends too. That on a file system that hangs is left behind.
func within[T any](limit time.Duration, path string, work func(context.Context) (T, error)) (value T, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	type outcome struct {
		value T
		err   error
	}
	done := make(chan outcome, 1)
	go func() {
		value, err := work(ctx)
		done <- outcome{value, err}
	}()
	select {
	case o := <-done:
		if o.err == nil || ctx.Err() == nil {
			return o.value, o.err
		}
	case <-ctx.Done():
	}
	return value, fmt.Errorf("%s still blocks after the limit of %v: use a regular file", path, limit)
}

// open opens a file that closes when ctx ends. It does not wait for the other end of a FIFO.
func open(ctx context.Context, path string, flags int) (*os.File, error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		flags |= sys.NonBlocking
	}
	file, err := os.OpenFile(path, flags, 0o666)
	if err == nil {
		context.AfterFunc(ctx, func() { file.Close() })
	}
	return file, err
}

var errNoPartner = errors.New("the pipe has no other end")

// awaitPartner repeats try while that returns errNoPartner, for partnerWait at most.
func awaitPartner(try func() error) error {
	for start := time.Now(); ; time.Sleep(partnerPause) {
		if err := try(); !errors.Is(err, errNoPartner) || time.Since(start) > partnerWait {
			return err
		}
	}
}
