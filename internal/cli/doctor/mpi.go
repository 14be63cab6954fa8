package doctor

import (
	"context"
	"debug/elf"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

const (
	mpiCheck   = "MPI"
	mpiLibrary = "libhiercoll-mpi.so"
	openMPI    = "Open MPI"
	mpich      = "MPICH"
)

// findMPILibrary looks in LD_PRELOAD, in a checkout, and where `make install` puts it. It returns "" if there is none.
func findMPILibrary() string {
	self, _ := os.Executable() // without it, one place fewer is looked at
	places := slices.DeleteFunc(strings.FieldsFunc(os.Getenv("LD_PRELOAD"), func(r rune) bool { return r == ':' || r == ' ' }),
		func(path string) bool { return !strings.Contains(filepath.Base(path), "hiercoll") })
	for _, folder := range []string{"mpi", filepath.Join(filepath.Dir(self), "..", "lib"), "/usr/local/lib"} {
		places = append(places, filepath.Join(folder, mpiLibrary))
	}
	for _, path := range places {
		if _, err := os.Stat(path); err == nil {
			return path
		}
	}
	return ""
}

// checkMPI says whether a library for preloading fits the mpiexec on the path.
func checkMPI(library string) Finding {
	const rebuild = "run `make -C mpi MPICC=mpicc` with the program's own mpicc"
	if library == "" {
		return Finding{mpiCheck, OK, "no " + mpiLibrary + " is found; only MPI programs need one", ""}
	}
	built, err := builtFor(library)
	if err != nil {
		return Finding{mpiCheck, Warn, fmt.Sprintf("%s cannot be read: %v", library, err), rebuild}
	} else if _, err := os.Stat(strings.TrimSuffix(library, ".so") + "-core.so"); err != nil {
		return Finding{mpiCheck, Warn, fmt.Sprintf("%s lacks its core: %v", library, err), "keep the two files that make builds in one folder"}
	}
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	version, err := exec.CommandContext(ctx, "mpiexec", "--version").CombinedOutput()
	isIn := func(word string) bool { return strings.Contains(string(version), word) }
	found := mpich
	switch {
	case slices.ContainsFunc([]string{"Open MPI", "OpenRTE"}, isIn):
		found = openMPI
	case err != nil || !slices.ContainsFunc([]string{"HYDRA", "Intel(R) MPI"}, isIn):
		return Finding{mpiCheck, OK, fmt.Sprintf("%s is built for %s; the path has no known mpiexec to compare it with", library, built), ""}
	}
	if found != built {
		return Finding{mpiCheck, Warn, fmt.Sprintf("%s is built for %s, but the mpiexec on the path is of %s", library, built, found), rebuild}
	}
	return Finding{mpiCheck, OK, fmt.Sprintf("%s fits the %s on the path", library, found), ""}
}

// builtFor goes by the world's handle, which is a symbol in Open MPI and a number in MPICH and its relatives.
func builtFor(library string) (string, error) {
	file, err := elf.Open(library)
	if err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }() // it was only read
	symbols, err := file.ImportedSymbols()
	if slices.ContainsFunc(symbols, func(s elf.ImportedSymbol) bool { return s.Name == "ompi_mpi_comm_world" }) {
		return openMPI, err
	}
	return mpich, err
}
