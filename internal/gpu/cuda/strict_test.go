package cuda_test

import (
	"cmp"
	"context"
	"encoding/hex"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda/standin"
	"github.com/hiercoll/hiercoll/internal/gpu/gpukernel"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func TestMain(m *testing.M) { testkit.Main(m) }

const size = 2 << 20

// A fixture is a context with some memory, two streams and an event.
type fixture struct {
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

func (f fixture) sum(dst cuda.Ptr) error {
	k := must(gpukernel.Load(f, cuda.Device{}))
	c := gpukernel.Combination{Dsts: []gpukernel.Buffer{{Start: dst}}, Srcs: []gpukernel.Buffer{{Start: f.memory}, {Start: f.memory}},
		Rows: 1, Columns: 2, In: kernel.Int32, Out: kernel.Int32}
	verdict := f.memory + 128
	return cmp.Or(f.Zero(verdict, 8, f.stream), k.Combine(c, verdict, f.stream), f.Synchronize(f.stream))
}

// firstByte reports what the other stream sees.
func (f fixture) firstByte() error {
	b := []byte{0}
	err := f.Download(b, f.memory, f.other)
	return cmp.Or(err, fmt.Errorf("the byte is %#x", b[0]))
}

// heldUp reports whether body returns, under a setting, while the stream waits for a value that never comes.
func (f fixture) heldUp(setting string, body func() error) error {
	name, value, _ := strings.Cut(setting, "=")
	word := must(f.AllocPinned(4))
	clear(word)
	if err := cmp.Or(os.Setenv(name, value), f.WaitValue(f.stream, cuda.Ptr(raw.Address(word)), 1, false)); err != nil {
		return err
	}
	time.AfterFunc(300*time.Millisecond, func() { fmt.Println("it is held up"); os.Exit(0) })
	return body()
}

// importElsewhere has another process open a handle, and keep it until this one ends.
func importElsewhere(h cuda.Handle) error {
	other := exec.Command(os.Args[0], os.Args[1], os.Args[2], "import", hex.EncodeToString(h[:]))
	untilTheEnd, output := must(other.StdinPipe()), must(other.StdoutPipe())
	return cmp.Or(other.Start(), second(output.Read([]byte{0})), second(untilTheEnd.Write(nil)))
}

// rules are programs that each break one of the driver's rules, with what the stand-in must answer.
var rules = map[string]struct {
	answer  string
	violate func(fixture) error
}{
	"the host reads device memory": {"the permissions are ---p", func(f fixture) error {
		maps := string(must(os.ReadFile("/proc/self/maps")))
		return protection(maps, f.memory)
	}},
	"no wait": {"the byte is 0xa5", func(f fixture) error { return cmp.Or(f.Zero(f.memory, 1, f.stream), f.firstByte()) }},
	"a wait before the record": {"the byte is 0xa5", func(f fixture) error {
		return cmp.Or(f.Zero(f.memory, 1, f.stream), f.WaitFor(f.other, f.event), f.Record(f.event, f.stream), f.firstByte())
	}},
	"none: a wait after the record": {"the byte is 0x0", func(f fixture) error {
		return cmp.Or(f.Zero(f.memory, 1, f.stream), f.Record(f.event, f.stream), f.WaitFor(f.other, f.event), f.firstByte())
	}},
	"another thread": {"INVALID_CONTEXT", func(f fixture) error {
		result := make(chan error)
		go func() { runtime.LockOSThread(); result <- f.Zero(f.memory, 1, f.stream) }()
		return <-result
	}},
	"another context's stream": {"INVALID_HANDLE", func(f fixture) error {
		return cuda.Within(f, must(f.PrimaryContext(1)), func() error { return f.Record(must(f.NewEvent()), f.stream) })
	}},
	"a kernel past the end": {"ILLEGAL_ADDRESS", func(f fixture) error { return f.sum(f.memory + size - 4) }},
	"a misaligned kernel":   {"MISALIGNED_ADDRESS", func(f fixture) error { return f.sum(f.memory + 66) }},
	"freed while in use": {"ILLEGAL_ADDRESS", func(f fixture) error {
		return cmp.Or(f.Zero(f.memory, 1, f.stream), f.Free(f.memory), f.Synchronize(f.stream))
	}},
	"its own handle":                      {"INVALID_CONTEXT", func(f fixture) error { return second(f.ImportMemory(must(f.ExportMemory(f.memory)))) }},
	"exporting the middle":                {"not an allocation's base", func(f fixture) error { return second(f.ExportMemory(f.memory + 256)) }},
	"exporting managed memory":            {"INVALID_VALUE", func(f fixture) error { return second(f.ExportMemory(must(f.AllocManaged(size)))) }},
	"a wait for a value in device memory": {"INVALID_VALUE", func(f fixture) error { return f.WaitValue(f.stream, f.memory, 1, false) }},
	"behind a wait in one hardware queue": {"it is held up", func(f fixture) error {
		return f.heldUp("STANDIN_ONE_QUEUE=1", f.firstByte)
	}},
	"a full queue": {"it is held up", func(f fixture) error {
		return f.heldUp("STANDIN_DEPTH=2", func() error { return cmp.Or(f.Zero(f.memory, 1, f.stream), f.Zero(f.memory, 1, f.stream)) })
	}},
	"beside a free": {"it is held up", func(f fixture) error {
		return f.heldUp("STANDIN_FREE_WAITS=1", func() error {
			go func() { _ = cuda.Within(f, must(f.PrimaryContext(0)), func() error { return f.Free(f.memory) }) }()
			time.Sleep(100 * time.Millisecond)
			return second(f.NewEvent())
		})
	}},
	"freed while imported": {"memory that another process has open", func(f fixture) error {
		return cmp.Or(importElsewhere(must(f.ExportMemory(f.memory))), f.Free(f.memory))
	}},
	"a destroyed event": {"event that does not exist", func(f fixture) error { return cmp.Or(f.DestroyEvent(f.event), f.Record(f.event, f.stream)) }},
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
			fmt.Println(must(d.ImportMemory(cuda.Handle(must(hex.DecodeString(args[1]))))))
			return second(io.ReadAll(os.Stdin))
		}
		return rules[args[0]].violate(fixture{d, must(d.Alloc(size)), must(d.NewStream()), must(d.NewStream()), must(d.NewEvent())})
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
