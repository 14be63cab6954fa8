// Telling GPU memory from the host's. An MPI that takes GPU pointers has loaded the vendor's library by the end of MPI_Init.
#include <glob.h>
#include <stdio.h>
#include <unistd.h>

#include "layer.h"

enum { PCI_VENDOR_INTEL = 0x8086 };

// From cuda.h.
enum { CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2, CU_MEMORYTYPE_HOST = 1 };

// Unlike cuPointerGetAttribute, it takes any pointer, and gives 0 for one that CUDA does not know.
static int (*cuPointerGetAttributes)(unsigned count, int *attributes, void **values, unsigned long long pointer);

// Whether this rank may have buffers on a GPU. After start_communicators, whether any rank may.
bool job_has_devices;

static void *library_named(const char *prefix) {
	const void *cursor = NULL;
	return next_library(prefix, &cursor);
}

static bool has_amd_gpu; // on this machine

static bool has_intel_gpu(void) {
	glob_t vendors;
	bool found = false;
	if (glob("/sys/class/drm/renderD*/device/vendor", 0, NULL, &vendors) != 0) return false;
	for (size_t i = 0; i < vendors.gl_pathc; i++) {
		FILE *file = fopen(vendors.gl_pathv[i], "re");
		unsigned vendor;
		if (file == NULL) continue;
		found = found || (fscanf(file, "%x", &vendor) == 1 && vendor == PCI_VENDOR_INTEL);
		fclose(file);
	}
	globfree(&vendors);
	return found;
}

static bool may_have_hip_memory(void) { return has_amd_gpu && library_named("libamdhip64.so") != NULL; }

// find_devices returns why the layer cannot start, or NULL. A library alone is no obstacle: hwloc loads them on machines with no GPU.
const char *find_devices(void) {
	void *cuda = library_named("libcuda.so");
	if (cuda != NULL) cuPointerGetAttributes = dlsym(cuda, "cuPointerGetAttributes");
	has_amd_gpu = access("/dev/kfd", F_OK) == 0;
	job_has_devices = cuPointerGetAttributes != NULL || has_amd_gpu; // the program may yet load HIP
	if (may_have_hip_memory() || (library_named("libze_loader.so") && has_intel_gpu())) {
		return "the process has a GPU of AMD or Intel, whose memory hiercoll cannot tell from the host's";
	}
	return NULL;
}

// is_on_device takes any buffer for a GPU's once the process has loaded HIP.
bool is_on_device(const struct buffer *buffer) {
	if (may_have_hip_memory()) return true;
	if (cuPointerGetAttributes == NULL) return false;
	MPI_Aint first_byte, extent;
	PMPI_Type_get_true_extent(buffer->type, &first_byte, &extent);
	int attribute = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
	unsigned memory_type = 0;
	void *value = &memory_type;
	// It fails if the process has not initialised CUDA, and so has no such memory.
	return cuPointerGetAttributes(1, &attribute, &value, (MPI_Aint)buffer->address + first_byte) == 0 && memory_type > CU_MEMORYTYPE_HOST;
}
