//go:build system

package cuda_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// facts compiles a program that prints what a header makes of each name in driver.h, and runs it.
func facts(t *testing.T, nvidias bool) string {
	header := testkit.ReadFile(t, "driver.h")
	var body strings.Builder
	each := func(pattern string, least int, line func(name string) string) {
		matches := testkit.Matches(pattern, header)
		if len(matches) < least {
			t.Fatalf("%s matches only %d lines of driver.h", pattern, len(matches))
		}
		for _, match := range matches {
			body.WriteString(line(match) + "\n")
		}
	}
	each(`typedef .* (\w+);`, 14, func(name string) string {
		return fmt.Sprintf(`printf("%s %%zu %%zu %%d\n", sizeof(%[1]s), alignof(%[1]s), std::is_class_v<%[1]s>);`, name)
	})
	each(`(CU\w+) = \d+,`, 40, func(name string) string { return fmt.Sprintf(`printf("%s %%d\n", int(%[1]s));`, name) })
	// A bare name stands for the version that cuda.h wants programs to call.
	each(`X\((cu\w+),`, 40, func(symbol string) string {
		name := strings.TrimSuffix(symbol, "_v2")
		if !nvidias || name == "cuDeviceGetUuid" { // before CUDA 13, its bare name is the one that ignores MIG
			name = symbol
		}
		return fmt.Sprintf(`puts(EXPANDED(%s));`, name)
	})

	dir, flags := t.TempDir(), []string{"g++", "-std=c++17", "-I", "."}
	if nvidias {
		include, _ := filepath.Glob(filepath.Join(testkit.NeedConda(t, "cuda"), "targets", "*", "include", "cuda.h"))
		// With cuda.h first, a call whose parameters differ from its own is declared twice in conflict.
		flags = append(flags, "-include", strings.Join(include, ""))
	}
	program := `#include <cstdio>
#include <type_traits>
#include "driver.h"
#define DECLARE(symbol, parameters, arguments) extern "C" CUresult symbol parameters;
DRIVER_CALLS(DECLARE)
#define QUOTED(name) #name
#define EXPANDED(name) QUOTED(name)
int main() {` + body.String() + "}\n"
	source, binary := filepath.Join(dir, "facts.cc"), filepath.Join(dir, "facts")
	testkit.WriteFile(t, source, program)
	testkit.MustRun(t, nil, append(flags, "-o", binary, source)...)
	return testkit.MustRun(t, nil, binary)
}

func TestDeclarationsMatchCUDAsHeader(t *testing.T) {
	testkit.NeedProgram(t, "g++", "g++")
	ours, theirs := strings.Split(facts(t, false), "\n"), strings.Split(facts(t, true), "\n")
	for i := range ours {
		if ours[i] != theirs[i] {
			t.Errorf("driver.h has %q, and cuda.h has %q", ours[i], theirs[i])
		}
	}
}

// Loading gets as far as cuInit only if NVIDIA's library has every symbol.
func TestNVIDIAsStubIsNamedAsSuch(t *testing.T) {
	stub := filepath.Join(testkit.NeedConda(t, "cuda"), "lib", "stubs", "libcuda.so")
	dir := t.TempDir()
	if err := os.Symlink(stub, filepath.Join(dir, "libcuda.so.1")); err != nil {
		t.Fatal(err)
	}
	output, _ := testkit.Run(t, []string{"LD_LIBRARY_PATH=" + dir}, append(breakRule, "")...)
	testkit.Contains(t, output, "libcuda.so.1: cuInit failed with error 34", "the toolkit's stub")
}
