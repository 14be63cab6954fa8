//go:build !linux

package ignored

// Restore does nothing on systems where no job runs.
func Restore() {}
