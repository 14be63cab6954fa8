//go:build !purego && !race

package kernel

import (
	"golang.org/x/sys/cpu"

	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

const (
	// REP MOVSB is slow to start. Past the cache's size, Go's own copy does better by avoiding the cache.
	minRepMovsb, maxRepMovsb = 2<<10 + 1, 2 << 20
	// On Zen 3 and 4 it is 20 times as slow if the two addresses nearly agree within their pages (glibc bug 30994).
	pageBytes, aliasBytes = 4 << 10, 64
)

// Copy copies src to the start of dst.
//
// Go's copy uses vector moves on AMD processors, and those fetch each line before they overwrite it. REP MOVSB
// takes whole lines unread, which is up to three times as fast where another core has them.
func Copy(dst, src []byte) {
	dst = dst[:len(src)]
	if len(src) < minRepMovsb || len(src) > maxRepMovsb || !cpu.X86.HasERMS || isJustBehind(dst, src) {
		copy(dst, src)
	} else {
		repMovsb(dst, src)
	}
}

// isJustBehind reports whether dst starts inside src, or nearly aliases it.
func isJustBehind(dst, src []byte) bool {
	distance := raw.Address(dst) - raw.Address(src)
	return distance < uintptr(len(src)) || distance%pageBytes > 0 && distance%pageBytes < aliasBytes
}

//go:noescape
func repMovsb(dst, src []byte)

var canStream = cpu.X86.HasAVX

// streamLines copies one or more whole cache lines with non-temporal stores, to the start of a line. Later stores cannot pass them.
//
//go:noescape
func streamLines(dst, src []byte)
