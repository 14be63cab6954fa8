package ignored

/*
#include <signal.h>
#include <stddef.h>
#include <stdint.h>

static uint64_t mask;

// A constructor runs before Go's runtime starts.
__attribute__((constructor)) static void note_ignored(void) {
	for (int s = 1; s <= 64; s++) {
		struct sigaction action;
		if (sigaction(s, NULL, &action) == 0 && action.sa_handler == SIG_IGN) mask |= UINT64_C(1) << (s - 1);
	}
}

static uint64_t ignored_mask(void) { return mask; }
*/
import "C"

// inherited has bit s-1 set for each signal s that was ignored when the process started.
func inherited() uint64 { return uint64(C.ignored_mask()) }
