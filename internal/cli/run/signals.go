package run

import (
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"github.com/hiercoll/hiercoll/internal/sys"
)

// relayTime is how long a signal gets to reach the other hosts, before the launcher suspends itself.
const relayTime = 100 * time.Millisecond

// notify is signal.Notify for the signals that are not ignored. Catching one would also stop the ranks from ignoring it.
func notify(channel chan<- os.Signal, signals ...os.Signal) {
	for _, s := range signals {
		if !signal.Ignored(s) {
			signal.Notify(channel, s)
		}
	}
}

func ignoredSignals() (ignored []syscall.Signal) {
	for s := syscall.Signal(1); s <= 64; s++ {
		if signal.Ignored(s) {
			ignored = append(ignored, s)
		}
	}
	return ignored
}

// notifyStop passes on the signals that end a job.
func notifyStop(channel chan<- os.Signal) {
	notify(channel, syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT, syscall.SIGHUP)
	// SIGPIPE does not say which pipe broke; the write's error does. Ranks would inherit Ignore.
	notify(make(chan os.Signal, 1), syscall.SIGPIPE)
}

// endsJob tells those from the signals that the ranks get and may outlive.
func endsJob(s syscall.Signal) bool {
	return s != sys.Suspend && !slices.Contains(sys.Relayed, os.Signal(s))
}

// relaySignals passes the other signals on to the ranks, until stop is called. It does not wait for the launcher's output, which may be blocked.
func (a *attempt) relaySignals() (stop func()) {
	signals, done := make(chan os.Signal, 8), make(chan struct{})
	notify(signals, sys.Relayed...)
	go func() {
		defer close(done)
		for s := range signals {
			if s != sys.TerminalStop {
				a.signalAll(s.(syscall.Signal))
				continue
			}
			a.signalAll(sys.Suspend) // a rank outside the terminal's session would ignore the terminal's own signal
			time.Sleep(relayTime)
			sys.SuspendSelf()
		}
	}()
	return func() {
		signal.Stop(signals)
		close(signals)
		<-done
	}
}
