package textfile

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/google/renameio/v2/maybe"
)

// Write replaces a file in one step, so that a full disk leaves the earlier one whole.
// What cannot be replaced, such as /dev/stdout or a file in a read-only folder, is written to.
func Write(path string, data []byte) error {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return os.WriteFile(path, data, 0o666)
	}
	target, err := filepath.EvalSymlinks(path)
	if err != nil {
		target = path
	}
	if err := maybe.WriteFile(target, data, 0o666); !errors.Is(err, fs.ErrPermission) && !errors.Is(err, syscall.EBUSY) {
		return err
	}
	return os.WriteFile(path, data, 0o666)
}
