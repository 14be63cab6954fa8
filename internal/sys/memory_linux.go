package sys

import (
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// NewMemfd returns an anonymous file of a size that can never change, so that
// no access to a mapping of it raises SIGBUS.
func NewMemfd(name string, size int) (FD, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return NoFD, os.NewSyscallError("memfd_create", err)
	}
	if err = unix.Ftruncate(fd, int64(size)); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err != nil {
		FD(fd).Close()
		return NoFD, os.NewSyscallError("sizing a memfd", err)
	}
	return FD(fd), nil
}

// Reserve gives a range of a memfd its pages now, on the caller's NUMA node.
func Reserve(ctx context.Context, file *os.File, offset, length int) error {
	// A signal undoes a whole fallocate, and Go's runtime sends many.
	const step = 2 << 20
	for end := offset + length; offset < end && ctx.Err() == nil; {
		err := unix.Fallocate(int(file.Fd()), 0, int64(offset), int64(min(step, end-offset)))
		if err == nil {
			offset += step
		} else if !errors.Is(err, unix.EINTR) {
			return os.NewSyscallError("fallocate", err)
		}
	}
	return ctx.Err()
}

// WithLock runs use under an exclusive lock on file.
func WithLock(file *os.File, use func() error) error {
	err := error(unix.EINTR)
	for errors.Is(err, unix.EINTR) {
		err = unix.Flock(int(file.Fd()), unix.LOCK_EX)
	}
	if err != nil {
		return os.NewSyscallError("flock", err)
	}
	return errors.Join(use(), os.NewSyscallError("flock", unix.Flock(int(file.Fd()), unix.LOCK_UN)))
}

// MakeReadOnly forbids writing to a mapping.
func MakeReadOnly(mapping []byte) error {
	return os.NewSyscallError("mprotect", unix.Mprotect(mapping, unix.PROT_READ))
}
