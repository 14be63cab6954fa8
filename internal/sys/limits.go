package sys

import (
	"errors"
	"fmt"
	"syscall"
)

// NameLimit adds, to an error that one of the process's limits causes, which limit that is and how to raise it.
func NameLimit(err error) error {
	switch {
	case errors.Is(err, syscall.EMFILE):
		return fmt.Errorf("%w: the limit is %d open files and this rank needs more; "+
			"raise it with `ulimit -n`, or close communicators that are no longer used", err, OpenFileLimit())
	case errors.Is(err, syscall.ETOOMANYREFS):
		return fmt.Errorf("%w: this user has more descriptors on their way between processes than `ulimit -n` allows; raise it", err)
	case errors.Is(err, syscall.ENFILE):
		return fmt.Errorf("%w: raise the machine's limit, fs.file-max", err)
	case errors.Is(err, syscall.EFBIG):
		return fmt.Errorf("%w: raise the limit on the size of a file, `ulimit -f`, which applies to shared memory too", err)
	}
	return err
}
