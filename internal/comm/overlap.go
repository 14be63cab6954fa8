package comm

import (
	"os"
	"runtime"
	"sync"

	"github.com/hiercoll/hiercoll/internal/p2p"
)

// makeRoomToOverlap allows a second thread if a nonblocking request is large. A small request ends too soon to be worth one.
func makeRoomToOverlap(bytes int) {
	if bytes > p2p.EagerBytes {
		allowSecondThread()
	}
}

// allowSecondThread lets a request run beside the program in a process that is bound to one CPU. With
// GOMAXPROCS=1 it would run only when Go preempts the program, every 10 ms, and the network would idle
// in between. It acts only once, so it does not override a GOMAXPROCS that the program sets later.
var allowSecondThread = sync.OnceFunc(func() {
	if runtime.NumCPU() == 1 && runtime.GOMAXPROCS(0) == 1 && os.Getenv("GOMAXPROCS") == "" {
		runtime.GOMAXPROCS(2)
	}
})
