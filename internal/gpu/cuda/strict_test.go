package cuda_test

import (
	"cmp"
	"context"
	"encoding/hex"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda/standin"
	"github.com/hiercoll/hiercoll/internal/gpu/gpukernel"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func TestMain(m *testing.M) { testkit.Main(m) }

const size = 2 << 20

// A scene is a context with some memory, two streams and an event.
type scene struct {
	cuda.Driver
	memory        cuda.Ptr
	stream, other cuda.Stream
	event         cuda.Event
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func (s scene) sum(dst cuda.Ptr) error {
	k := must(gpukernel.Load(s, cuda.Device{}))
	fold := gpukernel.Fold{In: kernel.Int32, Out: kernel.Int32}
	return cmp.Or(k.Combine(fold, []cuda.Ptr{dst}, []cuda.Ptr{s.memory, s.memory}, 2, s.stream), s.Synchronize(s.stream))
}

// firstByte reports what the other stream sees.
func (s scene) firstByte() error {
	b := []byte{0}
	err := s.Download(b, s.memory, s.other)
	return cmp.Or(err, fmt.Errorf("the byte is %#x", b[0]))
}

// importElsewhere has another process open a handle, and end without closing it.
func importElsewhere(h cuda.Handle) error {
	return exec.Command(os.Args[0], os.Args[1], os.Args[2], "import", hex.EncodeToString(h[:])).Run()
}

// rules each break one of the driver's, and say how the stand-in must answer.
var rules = map[string]struct {
	answer string
	breach func(scene) error
}{
	"the host reads device memory": {"the permissions are ---p", func(s scene) error {
		maps := string(must(os.ReadFile("/proc/self/maps")))
		return protection(maps, s.memory)
	}},
	"no wait": {"the byte is 0xa5", func(s scene) error { return cmp.Or(s.Zero(s.memory, 1, s.stream), s.firstByte()) }},
	"a wait before the record": {"the byte is 0xa5", func(s scene) error {
		return cmp.Or(s.Zero(s.memory, 1, s.stream), s.WaitFor(s.other, s.event), s.Record(s.event, s.stream), s.firstByte())
	}},
	"none: a wait after the record": {"the byte is 0x0", func(s scene) error {
		return cmp.Or(s.Zero(s.memory, 1, s.stream), s.Record(s.event, s.stream), s.WaitFor(s.other, s.event), s.firstByte())
	}},
	"another thread": {"INVALID_CONTEXT", func(s scene) error {
		result := make(chan error)
		go func() { runtime.LockOSThread(); result <- s.Zero(s.memory, 1, s.stream) }()
		return <-result
	}},
	"another context's stream": {"INVALID_HANDLE", func(s scene) error {
		return cuda.Within(s, must(s.PrimaryContext(1)), func() error { return s.Record(must(s.NewEvent(false)), s.stream) })
	}},
	"a kernel past the end": {"ILLEGAL_ADDRESS", func(s scene) error { return s.sum(s.memory + size - 4) }},
	"a misaligned kernel":   {"MISALIGNED_ADDRESS", func(s scene) error { return s.sum(s.memory + 66) }},
	"freed while in use": {"ILLEGAL_ADDRESS", func(s scene) error {
		return cmp.Or(s.Zero(s.memory, 1, s.stream), s.Free(s.memory), s.Synchronize(s.stream))
	}},
	"its own handle":           {"INVALID_CONTEXT", func(s scene) error { return second(s.ImportMemory(must(s.ExportMemory(s.memory)))) }},
	"exporting the middle":     {"not an allocation's base", func(s scene) error { return second(s.ExportMemory(s.memory + 256)) }},
	"exporting managed memory": {"INVALID_VALUE", func(s scene) error { return second(s.ExportMemory(must(s.AllocManaged(size)))) }},
	"exporting a plain event":  {"INVALID_HANDLE", func(s scene) error { return second(s.ExportEvent(s.event)) }},
	"freed while imported": {"memory that another process has open", func(s scene) error {
		return cmp.Or(importElsewhere(must(s.ExportMemory(s.memory))), s.Free(s.memory))
	}},
	"a destroyed event": {"event that does not exist", func(s scene) error { return cmp.Or(s.DestroyEvent(s.event), s.Record(s.event, s.stream)) }},
}

func second[T any](_ T, err error) error { return err }

// protection reports the permissions of the mapping that holds an address.
func protection(maps string, address cuda.Ptr) error {
	for line := range strings.Lines(maps) {
		var from, to cuda.Ptr
		var permissions string
		if _, err := fmt.Sscanf(line, "%x-%x %s", &from, &to, &permissions); err == nil && from <= address && address < to {
			return fmt.Errorf("the permissions are %s", permissions)
		}
	}
	return nil
}

var breakRule = testkit.Register("break-rule", func(_ context.Context, args []string) error {
	d, err := cuda.Load()
	if err != nil {
		return err
	}
	return cuda.Within(d, must(d.PrimaryContext(0)), func() error {
		if args[0] == "import" {
			return second(d.ImportMemory(cuda.Handle(must(hex.DecodeString(args[1])))))
		}
		return rules[args[0]].breach(scene{d, must(d.Alloc(size)), must(d.NewStream()), must(d.NewStream()), must(d.NewEvent(false))})
	})
})

func TestTheStandInIsStrict(t *testing.T) {
	env := append(standin.Env(t), "STANDIN_LATE_MS=1000000")
	for name, rule := range rules {
		t.Run(name, func(t *testing.T) {
			output, _ := testkit.Run(t, env, append(breakRule, name)...)
			testkit.Contains(t, output, rule.answer)
		})
	}
}
