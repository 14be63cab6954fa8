// Package keyfile keeps a per-user secret in a file, for jobs that get no secret from HIER_TOKEN or from the launcher.
package keyfile

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/config/textfile"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/sys"
)

// Name is the key file's path, as messages show it.
const Name = "~/.hiercoll/key"

// Advice is for a job whose ranks do not share the file.
const Advice = "give every rank the same " + config.Token + ", such as the output of `openssl rand -hex 16`"

const leastBytes, mostBytes = 16, 4 << 10

// Load returns the user's key, and makes it on first use.
func Load() (wire.Key, error) {
	key, err := load()
	if err != nil {
		return nil, fmt.Errorf("%w, because %s cannot be used: %w; %s", wire.ErrNoKey, Name, err, Advice)
	}
	return wire.Key(key), nil
}

func load() (string, error) {
	home, err := os.UserHomeDir()
	if err != nil {
		return "", err
	}
	path := filepath.Join(home, ".hiercoll", "key")
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		if err = create(path); err == nil {
			info, err = os.Stat(path)
		}
	}
	switch {
	case err != nil:
		return "", err
	case !info.Mode().IsRegular() || !sys.IsOwnFile(info):
		return "", fmt.Errorf("%s is not a plain file of this user's, so remove it", path)
	case info.Mode().Perm()&0o077 != 0:
		return "", fmt.Errorf("other users have access to %s, so remove it", path)
	}
	text, err := textfile.Read(path, mostBytes)
	if text = strings.TrimSpace(text); err == nil && len(text) < leastBytes {
		err = fmt.Errorf("%s has under %d characters, so remove it", path, leastBytes)
	}
	return text, err
}

// create writes a temporary file and hard-links it to path. Unlike rename, link lets only the first of several ranks win, on NFS too.
func create(path string) error {
	if err := os.Mkdir(filepath.Dir(path), 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	draft, err := os.CreateTemp(filepath.Dir(path), "new-key-")
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	_, err = fmt.Fprintln(draft, rand.Text())
	if err = errors.Join(err, draft.Sync(), draft.Close()); err == nil {
		err = os.Link(draft.Name(), path)
	}
	if errors.Is(err, fs.ErrExist) {
		return nil
	}
	return err
}
