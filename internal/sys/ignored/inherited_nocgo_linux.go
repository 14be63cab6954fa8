//go:build !cgo

package ignored

import (
	"fmt"
	"os"
	"strings"
)

// inherited has bit s-1 set for each ignored signal s. Without cgo, it sees only those that the runtime has left alone.
func inherited() (mask uint64) {
	status, _ := os.ReadFile("/proc/self/status") // without it, signal.Ignored still knows of SIGHUP and SIGINT
	_, rest, _ := strings.Cut(string(status), "\nSigIgn:")
	_, _ = fmt.Sscanf(rest, "%x", &mask)
	return mask
}
