package run

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// A program is what every rank runs.
type program struct {
	path   string
	binary []byte // for remote hosts, if it was built for this run
}

// resolve finds a program, or builds it if it is a Go package.
func resolve(ctx context.Context, name string, remote bool, cleaner *cleaner, stderr io.Writer) (program, error) {
	_, lookErr := exec.LookPath(name)
	info, statErr := os.Stat(name)
	first, _, isPath := strings.Cut(name, "/")
	switch {
	case lookErr == nil:
		return program{path: name}, nil
	case statErr == nil && info.IsDir():
		return build(ctx, name, ".", remote, cleaner, stderr)
	case statErr == nil && strings.HasSuffix(name, ".go"), statErr != nil && isPath && strings.Contains(strings.Trim(first, "."), "."):
		return build(ctx, ".", name, remote, cleaner, stderr)
	case remote && statErr != nil:
		return program{path: name}, nil // the hosts may have it
	case statErr == nil && !isPath:
		return program{}, fmt.Errorf("%q is not on the PATH: write ./%s for the file in this folder", name, name)
	case errors.Is(lookErr, fs.ErrPermission):
		return program{}, fmt.Errorf("%q is not executable: run chmod +x on it, or put its interpreter before it", name)
	}
	return program{}, fmt.Errorf("there is no program %q: give an executable's name or path, or the folder of a Go package", name)
}

func build(ctx context.Context, dir, target string, remote bool, cleaner *cleaner, stderr io.Writer) (p program, err error) {
	temp, err := cleaner.tempDir()
	if err != nil {
		return p, err
	}
	// Given a folder to write to, go names the binary, and refuses a package that is not main.
	cmd := exec.CommandContext(ctx, "go", "build", "-o", temp+string(filepath.Separator), target)
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, stderr, stderr
	cmd.Env = append(os.Environ(), "GOTMPDIR="+temp) // an interrupted build leaves its files
	err = cmd.Run()
	if built, _ := os.ReadDir(temp); err == nil && len(built) == 1 {
		p.path = filepath.Join(temp, built[0].Name())
	} else if err == nil {
		err = fmt.Errorf("it holds %d programs", len(built))
	}
	if err == nil && remote {
		p.binary, err = os.ReadFile(p.path)
	}
	if err != nil {
		return p, fmt.Errorf("cannot build %q as a Go program: %w; give one main package, or an executable", filepath.Join(dir, target), err)
	}
	return p, nil
}
