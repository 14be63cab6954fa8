//go:build linux && cgo

package main

import (
	"os"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
)

// This file adapts Go's runtime to being a guest in another language's process.

// refreshSettings brings Go's copy of the environment, which dates from the
// start of the process, up to date with what the program has done to it since.
func refreshSettings(environ []string) {
	stale := os.Environ()
	for _, variable := range slices.Concat(stale, environ) {
		switch name, value, _ := strings.Cut(variable, "="); {
		case !strings.HasPrefix(name, "HIER_") && name != "MASTER_ADDR" && name != "GLOO_SOCKET_IFNAME":
		case !slices.Contains(environ, variable):
			_ = os.Unsetenv(name) // the name is valid; a new value follows, if there is one
		case !slices.Contains(stale, variable):
			_ = os.Setenv(name, value)
		}
	}
}

// addProcessor keeps GOMAXPROCS above the number of groups, each of which may have a thread in a call. A rank that is bound to
// one core starts with GOMAXPROCS=1. The program's thread would then compete for the only P at each call,
// and during a call the control plane could answer other ranks only every 10 ms.
func addProcessor() {
	wanted := 2
	for range groups.Range {
		wanted++
	}
	if runtime.GOMAXPROCS(0) < wanted {
		runtime.GOMAXPROCS(wanted)
	}
}

// signalRoom is the stack space reserved for the program's signal handlers. Go would move a much larger variable to the heap.
const signalRoom = 120 << 10

var neverSet atomic.Bool

// keepRoomForSignals grows the goroutine's stack, by having a large frame that it never touches. Go asks that handlers be
// installed with SA_ONSTACK, but an unmodified program's are not. They run on the goroutine's stack, and would overflow a small one.
// The collector shrinks stacks, so this is called at each entry and in each long wait.
//
//go:noinline
func keepRoomForSignals() {
	if neverSet.Load() {
		var room [signalRoom]byte
		touch(room[:])
	}
}

//go:noinline
func touch([]byte) {}
