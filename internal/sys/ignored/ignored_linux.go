package ignored

import (
	"os/signal"
	"syscall"
)

// Restore ignores those signals again, so that signal.Ignored reports them and children inherit that. Call it first in main.
func Restore() {
	mask := inherited()
	for s := syscall.Signal(1); s <= 64; s++ {
		switch s {
		case syscall.SIGCHLD: // waiting for a child would fail
		case syscall.SIGURG: // the runtime preempts goroutines with it
		case syscall.SIGCONT: // it continues a process all the same, so a launcher must pass it on
		default:
			if mask>>(s-1)&1 != 0 {
				signal.Ignore(s)
			}
		}
	}
}
