//go:build !amd64 || purego || race

package kernel

// Copy copies src to the start of dst.
func Copy(dst, src []byte) { copy(dst[:len(src)], src) }

const canStream = false

func streamLines(dst, src []byte) { copy(dst, src) }
