//go:build linux && cgo

// Go starts its threads with the process's default stack. That is too small beside large thread-local variables,
// and too large to map where `ulimit -s` is huge. So the linker sends the pthread_attr_init of Go's runtime here: see exports_cgo.go.
#define _GNU_SOURCE
#include <pthread.h>

#include "stacks.h"

enum { STACK_BYTES = 8 << 20 };

int __real_pthread_attr_init(pthread_attr_t *attributes);

__attribute__((visibility("hidden"))) int __wrap_pthread_attr_init(pthread_attr_t *attributes) {
	static size_t thread_locals; // only the libraries of the first time count: those loaded later keep theirs on the heap
	thread_locals = thread_locals ?: thread_local_bytes();
	return __real_pthread_attr_init(attributes) ?: pthread_attr_setstacksize(attributes, STACK_BYTES + thread_locals);
}
