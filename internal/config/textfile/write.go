package textfile

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/google/renameio/v2/maybe"
)

// Write replaces a file in one step, so that a full disk leaves the earlier one whole.
// What cannot be replaced, such as /dev/stdout or a file in a read-only folder, is written to.
func Write(path string, data []byte) error {
	_, err := within(resultsWait, path, func(ctx context.Context) (any, error) { return nil, write(ctx, path, data) })
	return err
}

func write(ctx context.Context, path string, data []byte) error {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return writeInPlace(ctx, path, data)
	}
	target, err := filepath.EvalSymlinks(path)
	if err != nil {
		target = path
	}
	if err := maybe.WriteFile(target, data, 0o666); !errors.Is(err, fs.ErrPermission) && !errors.Is(err, syscall.EBUSY) {
		return err
	}
	return writeInPlace(ctx, path, data)
}

func writeInPlace(ctx context.Context, path string, data []byte) error {
	var file *os.File
	err := awaitPartner(func() (err error) {
		if file, err = open(ctx, path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC); errors.Is(err, syscall.ENXIO) && IsPipe(path) {
			return errNoPartner
		}
		return err
	})
	if errors.Is(err, errNoPartner) {
		return fmt.Errorf("%s is a pipe that had no reader for %v: start the reader first, or use a regular file", path, partnerWait)
	} else if err != nil {
		return err
	}
	_, err = file.Write(data)
	return errors.Join(err, file.Close())
}

// CheckWritable finds a bad path before the time to make its contents is spent. It leaves the file as it is, or absent.
func CheckWritable(path string) error {
	_, err := within(linesWait, path, func(ctx context.Context) (any, error) {
		if IsPipe(path) { // opening and closing it would end its reader's input
			return nil, nil
		}
		_, statErr := os.Lstat(path)
		file, err := open(ctx, path, os.O_WRONLY|os.O_CREATE)
		if err != nil {
			return nil, fmt.Errorf("%w; name a file in a folder that exists and can be written", err)
		}
		if errors.Is(statErr, os.ErrNotExist) {
			defer os.Remove(path)
		}
		return nil, file.Close()
	})
	return err
}
