package comm

import (
	"os"
	"runtime"
	"sync"

	"github.com/hiercoll/hiercoll/internal/p2p"
)

// makeRoomToOverlap is called for each request of so many bytes. Short ones take too little time to be worth a thread.
func makeRoomToOverlap(bytes int) {
	if bytes > p2p.EagerBytes {
		allowSecondThread()
	}
}

// allowSecondThread lets a request run beside the program in a process that is bound to one CPU. With
// GOMAXPROCS=1 it would run only when Go preempts the program, every 10 ms, and the network would idle
// in between. It acts once, so a program that sets GOMAXPROCS afterwards has the last word.
var allowSecondThread = sync.OnceFunc(func() {
	if runtime.NumCPU() == 1 && runtime.GOMAXPROCS(0) == 1 && os.Getenv("GOMAXPROCS") == "" {
		runtime.GOMAXPROCS(2)
	}
})
