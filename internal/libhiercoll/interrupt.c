//go:build linux && cgo

// Python runs its signal handlers only between bytecodes, so a thread that waits
// in Go, or in PyTorch's C++, would never see a Ctrl-C. This file counts SIGINTs, so that another thread can poll the count.

#include <signal.h>
#include <stddef.h>

#include "hiercoll.h"

static void (*pythonHandler)(int);
volatile long hierInterruptCount;

static void count(int signal) {
	__atomic_fetch_add(&hierInterruptCount, 1, __ATOMIC_RELAXED);
	pythonHandler(signal);
}

// hierInterrupts also reinstalls the counter in front of Python's handler, since signal.signal removes it. The caller holds the GIL.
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
