//go:build linux && cgo

package main

import (
	"runtime"
	"time"
)

// Calls from C never pass through Go's scheduler. After 10 ms of that, the runtime's monitor takes the thread for a goroutine that hogs
// its P, takes the P away after every call, and is woken by the next. On a rank's own core, that costs a program a tenth of its time.
const (
	// yieldEvery is often enough for the monitor to leave the thread alone, and fall asleep.
	yieldEvery = 5 * time.Millisecond
	// Before it does, it wakes some 60 times. So only a long run of calls is worth yielding in.
	worthwhileRun = 30
	// In a long run of calls this close, few need to read the clock.
	closeCalls, unclockedCalls = 20 * time.Microsecond, 16
)

var epoch = time.Now()

// A pace yields to the scheduler now and then during a steady run of calls.
type pace struct {
	run, closeRun, unclocked int
	lastCall, lastYield      time.Duration
}

func (p *pace) noteCall() {
	if p.unclocked--; p.unclocked < 0 && p.isDue(time.Since(epoch)) {
		runtime.Gosched()
	}
}

func (p *pace) isDue(now time.Duration) bool {
	gap := now - p.lastCall
	p.lastCall = now
	if p.run++; gap > yieldEvery {
		p.run = 0
	}
	if p.closeRun++; gap > closeCalls {
		p.closeRun = 0
	} else if p.closeRun > worthwhileRun {
		p.unclocked = unclockedCalls
	}
	if p.run < worthwhileRun || now-p.lastYield < yieldEvery {
		return false
	}
	p.lastYield = now
	return true
}
