package test

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/hiercoll/hiercoll/hier"
)

// useUpDescriptors leaves this process only so many to open.
func useUpDescriptors(spare int) error {
	err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 128, Max: 128})
	var taken []int
	for err == nil {
		var fd int
		if fd, err = syscall.Dup(0); err == nil {
			taken = append(taken, fd)
		}
	}
	if !errors.Is(err, syscall.EMFILE) {
		return err
	}
	for _, fd := range taken[:spare] {
		_ = syscall.Close(fd)
	}
	return nil
}

var crampedRank = inWorld("cramped", func(ctx context.Context, c *hier.Comm, args []string) (err error) {
	if err = hier.Barrier(ctx, c); err == nil && c.Rank() == 1 {
		spare, _ := strconv.Atoi(args[0])
		err = useUpDescriptors(spare)
	}
	if err != nil {
		return err
	}
	if err = hier.Barrier(ctx, c); err == nil && c.Rank() == 0 {
		err = hier.Send(ctx, c, []byte{1}, 1, 0)
	}
	if err == nil {
		err = hier.Barrier(ctx, c)
	}
	if err == nil && c.Rank() == 1 {
		err = hier.Recv(ctx, c, []byte{0}, 0, 0)
	}
	if err != nil && !strings.Contains(err.Error(), "ulimit -n") {
		return err
	}
	return nil
})

func TestAFirstMessageArrivesOrBlamesTheLimitOnDescriptors(t *testing.T) {
	for _, layout := range []string{"2", "2x1"} {
		for spare := range 4 {
			succeed(t, layout, []string{"HIER_TIMEOUT=20s"}, crampedRank, strconv.Itoa(spare))
		}
	}
}
