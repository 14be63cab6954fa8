//go:build linux && cgo

package cuda

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include "calls.h"

hiercoll_cuda_table hiercoll_cuda;

// open_driver fills in the table, or says what is missing. It returns 1 if that
// is the library, and 2 if it is a symbol.
static int open_driver(const char *file, char *why, size_t length) {
  void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
  if (!library) return snprintf(why, length, "%s", dlerror()), 1;
  const char *optional = "cuMemGetHandleForAddressRange cuStreamWriteValue32_v2 cuStreamWaitValue32_v2"; // these came with CUDA 11.7
#define LOOK_UP(symbol, parameters, arguments) \
  if (!(hiercoll_cuda.symbol = dlsym(library, #symbol)) && !strstr(optional, #symbol)) return snprintf(why, length, #symbol), 2;
  DRIVER_CALLS(LOOK_UP)
  return 0;
}
*/
import "C"

import (
	"fmt"
	"strings"
	"unsafe"
)

// Supported says that this build can load the driver.
const Supported = true

// library is the Driver that calls libcuda.
type library struct{ version int }

func load() (Driver, error) {
	var why [512]C.char
	switch C.open_driver(cString(Library), &why[0], C.size_t(len(why))) {
	case 1:
		return nil, fmt.Errorf("cannot load NVIDIA's driver (%s): install it, or start the container with its GPUs", C.GoString(&why[0]))
	case 2:
		return nil, fmt.Errorf("%s has no %s: install NVIDIA's driver 470 (CUDA 11.4) or later", Library, C.GoString(&why[0]))
	}
	if err := check("cuInit", C.cuInit(0)); err != nil {
		return nil, fmt.Errorf("%s: %w", Library, err)
	}
	var version C.int
	err := check("cuDriverGetVersion", C.cuDriverGetVersion(&version))
	return library{int(version)}, err
}

// cString returns text with a NUL at its end, for the length of one call.
func cString(text string) *C.char { return (*C.char)(unsafe.Pointer(&append([]byte(text), 0)[0])) }

var fixes = map[C.CUresult]string{
	C.CUDA_ERROR_OUT_OF_MEMORY:          "free some memory, or run fewer ranks on each GPU",
	C.CUDA_ERROR_STUB_LIBRARY:           "this is the toolkit's stub and not the driver: take its stubs folder out of LD_LIBRARY_PATH",
	C.CUDA_ERROR_DEVICE_UNAVAILABLE:     "the GPU may be in an exclusive compute mode: give each rank its own, or run MPS",
	C.CUDA_ERROR_NO_DEVICE:              "no GPU is visible: check nvidia-smi and CUDA_VISIBLE_DEVICES",
	C.CUDA_ERROR_JIT_COMPILER_NOT_FOUND: "install the driver's libnvidia-ptxjitcompiler.so.1 too",
	C.CUDA_ERROR_ILLEGAL_ADDRESS:        "a kernel of this process used memory that is freed or not its own; start the process again",
	C.CUDA_ERROR_SYSTEM_NOT_READY:       "on a machine with NVSwitches, start nvidia-fabricmanager",
	C.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: "the library and the kernel's module differ in version: reboot after an upgrade",
}

func check(call string, code C.CUresult) error {
	if code == C.CUDA_SUCCESS {
		return nil
	}
	text := fmt.Sprintf("%s failed with error %d", call, code)
	var name *C.char
	if C.cuGetErrorName(code, &name) == C.CUDA_SUCCESS { // the stub knows no names
		text += " (" + C.GoString(name) + ")"
	}
	if fix, known := fixes[code]; known {
		return fmt.Errorf("%s; %s", text, fix)
	}
	return fmt.Errorf("%s", text)
}

func (l library) Version() int { return l.version }

func (library) Devices() ([]Device, error) {
	var count C.int
	if err := check("cuDeviceGetCount", C.cuDeviceGetCount(&count)); err != nil {
		return nil, err
	}
	devices := make([]Device, count)
	for ordinal := range devices {
		if err := describe(ordinal, &devices[ordinal]); err != nil {
			return nil, err
		}
	}
	return devices, nil
}

func describe(ordinal int, d *Device) error {
	var device C.CUdevice
	if err := check("cuDeviceGet", C.cuDeviceGet(&device, C.int(ordinal))); err != nil {
		return err
	}
	var name, pci [256]C.char
	var uuid C.CUuuid
	if err := check("cuDeviceGetName", C.cuDeviceGetName(&name[0], C.int(len(name)-1), device)); err != nil {
		return err
	}
	if err := check("cuDeviceGetUuid", C.cuDeviceGetUuid_v2(&uuid, device)); err != nil {
		return err
	}
	C.cuDeviceGetPCIBusId(&pci[0], C.int(len(pci)-1), device) // an integrated GPU may have none
	id := C.GoBytes(unsafe.Pointer(&uuid), C.sizeof_CUuuid)
	d.Name, d.PCI = C.GoString(&name[0]), strings.ToLower(C.GoString(&pci[0]))
	d.UUID = fmt.Sprintf("GPU-%x-%x-%x-%x-%x", id[:4], id[4:6], id[6:8], id[8:10], id[10:])

	var unified int
	for which, field := range map[C.CUdevice_attribute]*int{
		C.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: &d.Major, C.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: &d.Minor,
		C.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: &d.Multiprocessors, C.CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING: &unified,
	} {
		var value C.int
		if err := check("cuDeviceGetAttribute", C.cuDeviceGetAttribute(&value, which, device)); err != nil {
			return err
		}
		*field = int(value)
	}
	d.Unified, d.RDMA = unified != 0, describeRDMA(device)
	return nil
}

func (library) HasNVLink(ordinal, other int) bool {
	var from, to C.CUdevice
	var hasAtomics C.int // which PCIe lacks
	return C.cuDeviceGet(&from, C.int(ordinal)) == C.CUDA_SUCCESS && C.cuDeviceGet(&to, C.int(other)) == C.CUDA_SUCCESS &&
		C.cuDeviceGetP2PAttribute(&hasAtomics, C.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED, from, to) == C.CUDA_SUCCESS && hasAtomics != 0
}

func (library) PrimaryContext(ordinal int) (Context, error) {
	var device C.CUdevice
	if err := check("cuDeviceGet", C.cuDeviceGet(&device, C.int(ordinal))); err != nil {
		return 0, err
	}
	var context C.CUcontext
	err := check("cuDevicePrimaryCtxRetain", C.cuDevicePrimaryCtxRetain(&context, device))
	return Context(context), err
}

func (library) Push(context Context) error {
	return check("cuCtxPushCurrent", C.cuCtxPushCurrent_v2(C.CUcontext(context)))
}

func (library) Pop() error {
	var context C.CUcontext
	return check("cuCtxPopCurrent", C.cuCtxPopCurrent_v2(&context))
}

func (library) SynchronizeAll() error { return check("cuCtxSynchronize", C.cuCtxSynchronize()) }
