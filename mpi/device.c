// Telling GPU memory from the host's. An MPI that takes GPU pointers has loaded the vendor's library by the end of MPI_Init.
#include <dlfcn.h>

#include "layer.h"

// From cuda.h.
enum { CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2, CU_MEMORYTYPE_HOST = 1 };

// Unlike cuPointerGetAttribute, it takes any pointer, and gives 0 for one that CUDA does not know.
static int (*cuPointerGetAttributes)(unsigned count, int *attributes, void **values, unsigned long long pointer);

// Whether this rank has loaded CUDA. After start_communicators, whether any rank has.
bool job_has_devices;

static void *library_named(const char *prefix) {
	const void *cursor = NULL;
	return next_library(prefix, &cursor);
}

// find_devices returns why the layer cannot start, or NULL.
const char *find_devices(void) {
	void *cuda = library_named("libcuda.so");
	if (cuda != NULL) cuPointerGetAttributes = dlsym(cuda, "cuPointerGetAttributes");
	job_has_devices = cuPointerGetAttributes != NULL;
	if (library_named("libamdhip64.so") || library_named("libze_loader.so")) {
		return "the process has loaded HIP or Level Zero, whose GPU memory hiercoll cannot tell from the host's";
	}
	return NULL;
}

bool is_on_device(const struct buffer *buffer) {
	if (cuPointerGetAttributes == NULL) return false;
	MPI_Aint first_byte, extent;
	PMPI_Type_get_true_extent(buffer->type, &first_byte, &extent);
	int attribute = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
	unsigned memory_type = 0;
	void *value = &memory_type;
	// It fails if the process has not initialised CUDA, and so has no such memory.
	return cuPointerGetAttributes(1, &attribute, &value, (MPI_Aint)buffer->address + first_byte) == 0 && memory_type > CU_MEMORYTYPE_HOST;
}
