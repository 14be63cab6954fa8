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
