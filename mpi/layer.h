// The layer that gives an MPI program hiercoll's collectives, through MPI's profiling interface.
//
//	entry.c, large_count.c  the MPI functions that it takes over
//	route.c                 whether a call is served or passed on
//	serve.c, error.c        a served call's buffers, and its failure
//	communicator.c          when the core adopts a communicator
//	group.c                 how the core adopts it
//	datatype.c, device.c    what a buffer holds, and where it lies
//	init.c                  MPI_Init, and the end
//	core.c                  loading Go into a C process
//
// All ranks must make the same choice between hiercoll and MPI. So a choice depends only on arguments that MPI
// requires to be the same on all ranks, or on a vote.
#pragma once

#include <fenv.h>
#include <mpi.h>
#include <signal.h>
#include <stddef.h>

#include "hiercoll.h"

#define EXPORTED __attribute__((visibility("default")))

// Buffer sizes for the text of an error or a warning, and for a communicator's name.
enum { MAX_TEXT = 4096, MAX_NAME = MPI_MAX_OBJECT_NAME + 32 };

#ifdef OPEN_MPI
#define IS_OPEN_MPI true
#else
#define IS_OPEN_MPI false
#endif

// A shortcut caches the decision to pass a short call of one kind to MPI. Deciding again would add a tenth to the next such call's time.
struct shortcut {
	MPI_Datatype type;
	MPI_Op op;
	MPI_Count most_count;       // the largest count that is passed to MPI; 0 while the shortcut is unset
	struct hier_signature described; // for a count of 1
};

// A group is what a communicator has once the core has adopted it.
struct group {
	struct hier_layer layer; // first, so that the core's pointer to it leads back here
	MPI_Comm comm;
	hier_group number;
	char name[MAX_NAME];
	struct hier_policy policy;
	struct shortcut shortcuts[HIER_KINDS]; // only the world has any
	int error_code; // of the failure that broke it, if any
};

struct communicator {
	int rank, size;
	struct group *group;      // NULL while MPI serves it alone
	uint64_t work, next_vote; // see adopt_if_it_pays
};

// A buffer has one block, or a block for each rank. Its count is that of a block.
struct buffer {
	void *address;
	MPI_Count count;
	MPI_Datatype type;
};

struct call {
	// The program's arguments.
	enum hier_kind kind;
	MPI_Comm comm;
	struct buffer send, recv; // Bcast has only recv
	MPI_Op op;
	int root;

	// What is_served has found.
	struct communicator *communicator; // NULL unless the call is in its log
	struct hier_signature described;
	int64_t block_bytes;
	bool has_failed; // in the core
};

// route.c
bool is_served(struct call *call);
int end_call(struct call *call, int result);
void log_counts(void);

// serve.c
int serve(struct call *call);

// error.c
int raise_failure(struct call *call);
void raise_from_outside(struct hier_layer *layer, char *text);

// communicator.c
extern struct communicator world; // it has no group unless the layer has started
void start_communicators(const char *obstacle);
void stop_communicators(void);
struct communicator *communicator_of(MPI_Comm comm);
int free_communicator(MPI_Comm *comm, int (*release)(MPI_Comm *));
void adopt_if_it_pays(struct communicator *c, MPI_Comm comm, uint64_t work);
void progress(void);

// group.c
bool open_group(struct communicator *c, MPI_Comm comm, const char *obstacle);
void close_group(struct communicator *c);
bool is_within_world(MPI_Comm comm);
void *allocate(size_t bytes);

// datatype.c
void learn_datatypes(void);
int64_t bytes_in(const struct buffer *block);
bool describe_reduction(MPI_Datatype type, MPI_Op op, struct hier_signature *described);
bool is_predefined(MPI_Datatype type);
bool is_dense(MPI_Datatype type);

// device.c
extern bool job_has_devices;
const char *find_devices(void);
bool is_on_device(const struct buffer *buffer);

// core.c
#define CORE_FUNCTIONS(X) \
	X(hierOpen) X(hierGetRootInfo) X(hierSetRootInfo) X(hierJoined) X(hierFailure) X(hierPolicy) \
	X(hierPrepareThread) X(hierRun) X(hierAbort) X(hierLog) X(hierClose)
#define AS_POINTER(name) __typeof__(name) *name;
struct core {
	CORE_FUNCTIONS(AS_POINTER)
};
extern struct core core;
const char *load_core(void);
void *next_library(const char *prefix, const void **cursor);
bool run_in_core(hier_group group, const struct hier_signature *call, void *dst, int64_t dst_bytes, const void *src, int64_t src_bytes);
enum hier_error_kind copy_failure(hier_group group, char text[MAX_TEXT]);

// The state that shield_thread saves and resets, because Go cannot run with the program's values, and Go's threads must not inherit them.
struct thread_state {
	sigset_t signals; // a goroutine's stack is too small for the program's handlers, and only hierRun makes room for them
	fenv_t floats;    // Go's runtime expects no traps
};
struct thread_state shield_thread(void);
void restore_thread(const struct thread_state *state);

// SHIELDED wraps every call into the core except hierRun, where it would cost too much.
#define SHIELDED(statement)                          \
	do {                                             \
		struct thread_state state = shield_thread(); \
		statement;                                   \
		restore_thread(&state);                      \
	} while (0)
