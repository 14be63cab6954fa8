// The layer that gives an MPI program hiercoll's collectives, through MPI's profiling interface.
//
//	entry.c, large_count.c  the MPI functions that it takes over
//	arguments.c             what each kind of call sends and receives
//	route.c                 whether a call is served or passed on
//	serve.c, error.c        a served call's buffers, and its failure
//	record.c                counting, timing and tracing the calls
//	communicator.c          when the core adopts a communicator
//	pool.c, group.c         the groups that the core has, and how one is set up
//	network.c               MPI's messages, lent to the core
//	datatype.c, device.c    what a buffer holds, and where it lies
//	init.c                  MPI_Init, and the end
//	core.c                  loading Go into a C process
//
// All ranks must make the same choice between hiercoll and MPI. So a choice depends only on arguments that MPI
// requires to be the same on all ranks, or on a vote. Where the two may give different bits, it never depends on earlier calls.
#pragma once

#include <dlfcn.h>
#include <fenv.h>
#include <mpi.h>
#include <signal.h>
#include <stddef.h>

#include "hiercoll.h"

#define EXPORTED __attribute__((visibility("default")))

// The layer takes over the PMPI_ names too, which Fortran's bindings and profilers call. REAL is MPI's own function of such a name.
// It is looked up on first use, since another library's constructor may call MPI before the layer's has run.
#define REAL(name) REAL_EXPANDED(name)
#define REAL_EXPANDED(name) ({ static __typeof__(PMPI_##name) *found; found ?: (found = dlsym(RTLD_NEXT, "PMPI_" #name)); })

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

struct network {
	struct hier_network functions; // first, so that the core's pointer to it leads back here
	const int *world_ranks;
	int own_slot, *slots; // of the group in each rank's pool
};

// Each group takes a segment and a dozen descriptors. The world has one more.
enum { MAX_GROUPS = 32 };

// A group is the core's communicator for some ranks. pool.c says which of MPI's may use it.
struct group {
	struct hier_layer layer; // first, so that the core's pointer to it leads back here
	MPI_Comm comm;           // of its latest call
	hier_group number;
	struct network network;
	int serial; // the same on all its ranks, and higher for a later group of those ranks
	int size, *world_ranks;
	int users;
	int64_t takers, checked_identity; // see check_order
	struct hier_policy policy;
	int error_code; // of the failure that broke it, if any
};

struct communicator {
	int rank, size;
	struct group *group;      // NULL while MPI serves it alone
	uint64_t work, next_vote; // see adopt_if_it_pays
	int64_t identity, copies; // the same on all ranks, and tells it from the others that share its group
};

struct buffer {
	void *address;
	MPI_Count count; // of one block, unless the counts vary
	MPI_Datatype type;
};

// The counts of a buffer whose blocks vary. They are MPI_Count and MPI_Aint in a large-count call, and otherwise int.
struct varying {
	const void *counts, *displacements; // with no displacements, the blocks follow each other
	bool is_large;
};

// A side is the buffer that a call sends, or the one that it receives into.
struct side {
	struct buffer buffer;
	struct varying varying;
	// What measure has found.
	int blocks; // 0 on a rank that does not use it
	bool varies;
	int64_t element_bytes, bytes;
};

struct call {
	// The program's arguments. Bcast has its buffer on both sides.
	enum hier_kind kind;
	MPI_Comm comm;
	struct side send, recv;
	MPI_Op op;
	int root;

	// What is_served has found.
	struct group *group; // NULL unless the call is in its log
	int rank, size;
	int64_t identity;
	int value_bytes; // of a pair that has padding, and otherwise 0
	struct hier_signature described;
	int64_t bytes;                 // as in the policy; negative if it is not known
	bool drops_result, is_logical; // see serve.c
	const char *why_passed;
	int64_t began; // 0 unless it is recorded
	bool has_failed; // in the core
};

// arguments.c
enum party { NO_RANK, ROOT_RANK, OTHER_RANKS, EVERY_RANK };
enum blocks { ONE_BLOCK, EQUAL_BLOCKS, VARYING_BLOCKS };
extern const struct kind {
	const char *name;
	struct shape {
		enum party party;
		enum blocks blocks;
	} send, recv;
	bool reduces;
} kinds[HIER_KINDS];
bool has_root(enum hier_kind kind);
bool has_equal_counts(enum hier_kind kind);
bool measure(struct call *call);
bool has_plain_buffers(const struct call *call);
MPI_Count count_of(const struct side *side, int block);
struct buffer block_of(const struct side *side, int block, MPI_Count elements_before);

// route.c
bool is_served(struct call *call);
int end_call(struct call *call, int result);

// serve.c
int serve(struct call *call);
void check_signature(struct call *call);

// record.c
extern bool is_recording;
extern _Thread_local MPI_Comm freed_in_call;
int64_t begin_record(void);
void record(const struct call *call, int result);
int record_passed(const char *name, MPI_Comm comm, int64_t began, int result);
void name_communicator(MPI_Comm comm, char name[MAX_NAME]);
void log_counts(void);

// error.c
int raise_failure(struct call *call);
void raise_from_outside(struct hier_layer *layer, char *text);

// communicator.c
extern struct communicator world; // it has no group unless the layer has started
void start_communicators(const char *obstacle);
void stop_communicators(void);
struct communicator *communicator_of(MPI_Comm comm);
int free_communicator(MPI_Comm *comm, int (*release)(MPI_Comm *));
void adopt_if_it_pays(struct communicator *c, MPI_Comm comm, uint64_t work, bool is_last_chance);
void progress(void);

// pool.c
extern bool shares_groups, has_sessions;
struct group *take_group(struct communicator *c, MPI_Comm comm, bool is_needed);
void return_group(struct group *g);
void close_pool(void);

// group.c
struct group *open_group(const struct communicator *c, MPI_Comm comm, int slot, const char *obstacle);
void close_group(struct group *g);
int *world_ranks_of(MPI_Comm comm, int *size);
bool is_within_world(MPI_Comm comm);
__attribute__((format(printf, 1, 2))) void warn(const char *format, ...);
void *allocate(size_t bytes);

// network.c
extern MPI_Comm lent_comm;
void open_network(struct group *g, MPI_Comm comm, int slot);

// datatype.c
void learn_datatypes(void);
int64_t size_of(MPI_Datatype type);
bool describe_reduction(struct call *call, MPI_Datatype type);
bool has_exact_result(const struct hier_signature *described);
bool is_predefined(MPI_Datatype type);
bool is_dense(MPI_Datatype type);

// device.c
extern bool job_has_devices;
const char *find_devices(void);
bool is_on_device(const struct buffer *buffer);

// core.c
#define CORE_FUNCTIONS(X) \
	X(hierOpen) X(hierGetRootInfo) X(hierSetRootInfo) X(hierJoined) X(hierFailure) X(hierOfferNetwork) X(hierPolicy) \
	X(hierPrepareThread) X(hierRun) X(hierAbort) X(hierLog) X(hierRecord) X(hierClose)
#define AS_POINTER(name) __typeof__(name) *name;
struct core {
	CORE_FUNCTIONS(AS_POINTER)
};
extern struct core core;
const char *load_core(void);
void *next_library(const char *prefix, const void **cursor);
void prepare_thread(void);
bool run_in_core(hier_group group, const struct hier_call *call);
enum hier_error_kind copy_failure(hier_group group, char text[MAX_TEXT]);

// The state that shield_thread saves and resets, because Go cannot run with the program's values, and Go's threads must not inherit them.
struct thread_state {
	sigset_t signals; // a goroutine's stack is too small for the program's handlers, and only hierRun makes room for them
	fenv_t floats;    // Go's runtime expects no traps
};
struct thread_state shield_thread(void);
void restore_thread(const struct thread_state *state);

// SHIELDED wraps every call into the core except hierRun and hierRecord, where it would cost too much.
#define SHIELDED(statement)                          \
	do {                                             \
		struct thread_state state = shield_thread(); \
		statement;                                   \
		restore_thread(&state);                      \
	} while (0)
