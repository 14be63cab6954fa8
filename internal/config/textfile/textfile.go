// Package textfile reads and writes the files that users name. No wait for one is without end.
package textfile

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Read returns the text of a file of results, of at most limit bytes.
func Read(path string, limit int) (string, error) { return read(path, limit, resultsWait) }

// Lines returns the lines of a small file that a user wrote, with no spaces at their ends.
func Lines(path string, limit int) ([]string, error) {
	text, err := read(path, limit, linesWait)
	lines := strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text), "\n")
	for i := range lines {
		lines[i] = strings.TrimSpace(lines[i])
	}
	return lines, err
}

func read(path string, limit int, wait time.Duration) (string, error) {
	data, err := within(wait, path, func(ctx context.Context) ([]byte, error) {
		file, err := open(ctx, path, os.O_RDONLY)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		limited := io.LimitReader(file, int64(limit)+1)
		if info, err := file.Stat(); err == nil && info.Mode()&fs.ModeNamedPipe != 0 {
			return readPipe(path, info, limited)
		}
		return io.ReadAll(limited)
	})
	if err != nil {
		return "", err
	}
	if len(data) > limit {
		return "", fmt.Errorf("%s is larger than the limit of %d KiB", path, limit>>10)
	}
	text, _, err := transform.String(unicode.BOMOverride(transform.Nop), string(data))
	return text, err
}

// lastPipe keeps what a pipe gave, since one process may load its settings several times.
var lastPipe struct {
	sync.Mutex
	path string
	info fs.FileInfo
	data []byte
}

func readPipe(path string, info fs.FileInfo, pipe io.Reader) (data []byte, err error) {
	lastPipe.Lock()
	defer lastPipe.Unlock()
	err = awaitPartner(func() (err error) {
		// A pipe with no writer reads as empty.
		if data, err = io.ReadAll(pipe); err != nil || len(data) > 0 {
			return err
		}
		if data = lastPipe.data; lastPipe.path == path && os.SameFile(lastPipe.info, info) {
			return nil
		}
		return errNoPartner
	})
	if errors.Is(err, errNoPartner) {
		return nil, fmt.Errorf("%s is a pipe that is empty and had no writer for %v: start the writer first, "+
			"or use a regular file, which several processes can read", path, partnerWait)
	} else if err == nil {
		lastPipe.path, lastPipe.info, lastPipe.data = path, info, data
	}
	return data, err
}
