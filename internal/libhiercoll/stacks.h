// A new thread's stack also holds its thread-local variables, which in some programs take more than a whole stack's usual size.
#pragma once

#include <link.h>

static inline int add_thread_locals(struct dl_phdr_info *library, size_t size, void *total) {
	(void)size;
	for (const ElfW(Phdr) *header = library->dlpi_phdr; header < library->dlpi_phdr + library->dlpi_phnum; header++) {
		if (header->p_type == PT_TLS) *(size_t *)total += header->p_memsz + header->p_align;
	}
	return 0;
}

static inline size_t thread_local_bytes(void) {
	size_t total = 0;
	dl_iterate_phdr(add_thread_locals, &total);
	return total;
}
