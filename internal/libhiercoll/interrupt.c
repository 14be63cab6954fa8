//go:build linux && cgo

// Python runs its signal handlers only between bytecodes, so a thread that waits
// in Go, or in PyTorch's C++, would never see a Ctrl-C. This counts them for another thread.

#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>

#include "hiercoll.h"

static void (*pythonHandler)(int);
atomic_long hierInterruptCount; // Python reads it at each call, where a function would cost too much

static void count(int signal) {
	hierInterruptCount++;
	pythonHandler(signal);
}

// Each call puts the counter in front of Python's handler again, since signal.signal removes it. The caller holds the GIL.
long hierInterrupts(void) {
	struct sigaction action;
	sigaction(SIGINT, NULL, &action);
	if (pythonHandler == NULL && action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN && !(action.sa_flags & SA_SIGINFO)) {
		pythonHandler = action.sa_handler;
	}
	if (pythonHandler != NULL && action.sa_handler == pythonHandler) {
		action.sa_handler = count;
		sigaction(SIGINT, &action, NULL);
	}
	return hierInterruptCount;
}
