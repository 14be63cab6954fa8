// Package cuda calls NVIDIA's driver, which it loads at run time.
//
// The driver keeps a current context for each thread, and goroutines move between
// threads. So every call that needs a context is made inside [Within].
package cuda

import (
	"cmp"
	"fmt"
	"runtime"
	"sync"
)

// Library is the file that the driver installs.
const Library = "libcuda.so.1"

// The driver's objects.
type (
	// A Ptr is an address in the driver's address space, which the host may not be able to read.
	Ptr uint64
	// A Context holds one process's state on one device.
	Context uintptr
	// A Stream is a queue of work. Zero is the context's default stream.
	Stream uintptr
	// An Event marks a point in a stream.
	Event uintptr
	// A Module is loaded code.
	Module uintptr
	// A Function is a kernel of a Module.
	Function uintptr
	// A Handle names an allocation to another process.
	Handle [64]byte
)

// Plus returns the address so many bytes further on.
func (p Ptr) Plus(bytes int) Ptr { return p + Ptr(bytes) }

// A Device describes one of the GPUs that this process sees.
type Device struct {
	Name, UUID      string
	PCI             string // as sysfs writes it
	Major, Minor    int    // the compute capability
	Multiprocessors int
	Unified         bool // it shares one address space with the host
	RDMA            RDMA
}

// RDMA says what a GPU offers to a network device that reads and writes its memory.
type RDMA struct {
	Supported, DMABuf bool
	// Ordered says that its kernels see such a write once that has completed. If not, they do after a WaitValue that flushes, if it CanFlush.
	Ordered, CanFlush bool
}

// An Allocation describes the memory at an address.
type Allocation struct {
	// OnDevice is false for host memory, and for an address that the driver does not know.
	OnDevice, Managed bool
	Exportable        bool    // it has a Handle
	ID                uint64  // never used again in this process, unlike the address
	Context           Context // zero for pool and VMM memory
	Ordinal           int
	Base              Ptr
	Bytes             int
}

// A Driver is the calls that hiercoll makes. Those that take a Stream queue work
// and return before it is done, unless they say otherwise.
type Driver interface {
	// Version is 1000 times the major version of CUDA, plus 10 times the minor.
	Version() int
	Devices() ([]Device, error)
	// HasNVLink reports whether two GPUs reach each other through NVLink, and not through PCIe.
	HasNVLink(ordinal, other int) bool
	// PrimaryContext is the one that the CUDA runtime uses too. It lasts as long as the process.
	PrimaryContext(ordinal int) (Context, error)
	Push(Context) error
	Pop() error
	// SynchronizeAll returns once all streams of the context are done.
	SynchronizeAll() error

	Alloc(bytes int) (Ptr, error)
	AllocManaged(bytes int) (Ptr, error)
	AllocPooled(bytes int, s Stream) (Ptr, error)
	Free(Ptr) error
	// AllocPinned returns host memory whose address is a Ptr as well.
	AllocPinned(bytes int) ([]byte, error)
	FreePinned([]byte) error
	Inspect(Ptr) (Allocation, error)

	Copy(dst, src Ptr, bytes int, s Stream) error
	Zero(dst Ptr, bytes int, s Stream) error
	// Upload and Download return once the stream is done.
	Upload(dst Ptr, src []byte, s Stream) error
	Download(dst []byte, src Ptr, s Stream) error

	// AllowRDMA readies an allocation for a network device.
	AllowRDMA(base Ptr) error
	// ExportDMABuf returns a descriptor of whole pages from Alloc, which the caller closes.
	ExportDMABuf(base Ptr, bytes int) (fd int, err error)

	ExportMemory(base Ptr) (Handle, error)
	ImportMemory(Handle) (Ptr, error)
	CloseImport(base Ptr) error

	// NewStream returns a stream that does not wait for the default one.
	NewStream() (Stream, error)
	DestroyStream(Stream) error
	ContextOf(Stream) (Context, error)
	// Capture reports whether the stream's work goes into a graph, and numbers that capture.
	Capture(Stream) (id uint64, isCapturing bool, err error)
	// IgnoreCaptures lets this thread make the calls that a capture in progress would forbid, such as Alloc.
	IgnoreCaptures() (restore func())
	Done(Stream) (bool, error)
	Synchronize(Stream) error
	// WriteValue has the stream write a word of pinned memory, once its earlier work is done and visible.
	WriteValue(s Stream, word Ptr, value uint32) error
	// WaitValue holds the stream's later work back until such a word has reached value, counting round.
	// With flush, that work also sees what network devices have finished writing.
	WaitValue(s Stream, word Ptr, value uint32, flush bool) error

	NewEvent() (Event, error)
	// Reached reports whether the event's latest Record is done, or there is none.
	Reached(Event) (bool, error)
	DestroyEvent(Event) error
	Record(Event, Stream) error
	// WaitFor holds the stream's later work back until the event's latest Record
	// is reached. A Record that is called afterwards does not count.
	WaitFor(Stream, Event) error

	LoadModule(ptx string) (Module, error)
	Function(m Module, name string) (Function, error)
	// Launch queues a kernel that has one parameter, a struct, on a grid of so many rows of blocks.
	Launch(f Function, blocks, rows, threads int, parameter []byte, s Stream) error
}

// Load returns the initialised driver, or says why there is none.
var Load = sync.OnceValues(load)

// Within runs body with a context current, and leaves the thread's own as it was.
func Within(d Driver, context Context, body func() error) (err error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := d.Push(context); err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, d.Pop()) }()
	return body()
}

// VersionName writes a Driver's Version as people do.
func VersionName(version int) string { return fmt.Sprintf("%d.%d", version/1000, version%1000/10) }
