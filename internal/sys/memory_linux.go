package sys

import (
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

// TryLock takes an exclusive lock on file, or reports that another process has it.
func TryLock(file *os.File) (locked bool, err error) {
	err = unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) || errors.Is(err, unix.EINTR) {
		return false, nil
	}
	return err == nil, os.NewSyscallError("flock", err)
}

// Hold takes a shared lock on a file, which lasts until this process closes the file or ends. A forked child does not get it.
func (fd FD) Hold() error {
	return os.NewSyscallError("fcntl", unix.FcntlFlock(uintptr(fd), unix.F_SETLK, &unix.Flock_t{Type: unix.F_RDLCK}))
}

// LetGo undoes Hold, and reports whether any other process still holds the file.
func (fd FD) LetGo() (isHeld bool, err error) {
	other := unix.Flock_t{Type: unix.F_WRLCK}
	err = errors.Join(unix.FcntlFlock(uintptr(fd), unix.F_SETLK, &unix.Flock_t{Type: unix.F_UNLCK}), unix.FcntlFlock(uintptr(fd), unix.F_GETLK, &other))
	return other.Type != unix.F_UNLCK, os.NewSyscallError("fcntl", err)
}

// Unlock undoes TryLock.
func Unlock(file *os.File) error {
	return os.NewSyscallError("flock", unix.Flock(int(file.Fd()), unix.LOCK_UN))
}

// MakeReadOnly forbids writing to a mapping.
func MakeReadOnly(mapping []byte) error {
	return os.NewSyscallError("mprotect", unix.Mprotect(mapping, unix.PROT_READ))
}
