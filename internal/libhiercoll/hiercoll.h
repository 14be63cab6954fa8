// The C interface of hiercoll's Go core, which the MPI layer and the PyTorch backend both call.
// It is private to those two. They must check all arguments, because the core trusts them.
//
// The constants and layouts are defined only here. Go maps them to its own in convert_cgo.go, and Python parses this file.
// For that parser, no enum has explicit values, and each field that Python uses has 64 bits and its own line.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// A group is one of PyTorch's process groups, or one of MPI's communicators. Its number is never 0, and stays safe to use after hierClose.
typedef int64_t hier_group;

enum hier_kind {
	HIER_ALLREDUCE, HIER_REDUCE, HIER_BCAST, HIER_ALLGATHER, HIER_REDUCE_SCATTER, HIER_BARRIER,
	HIER_GATHER, HIER_SCATTER, HIER_ALLTOALL_V, HIER_ALLGATHER_V,
	HIER_ALLTOALL, HIER_GATHER_V, HIER_SCATTER_V, HIER_REDUCE_SCATTER_V, HIER_SCAN, HIER_EXSCAN,
	HIER_ALLREDUCE_PAIRS, // MINLOC or MAXLOC: its op is HIER_MIN or HIER_MAX, and its type is a hier_pair
	HIER_REFUSED,         // takes the place of a call with bad arguments; it succeeds only if all ranks have refused theirs
	HIER_KINDS
};

enum hier_type {
	HIER_INT8, HIER_INT16, HIER_INT32, HIER_INT64, HIER_UINT8, HIER_UINT16, HIER_UINT32, HIER_UINT64,
	HIER_FLOAT16, HIER_BFLOAT16, HIER_FLOAT32, HIER_FLOAT64, HIER_COMPLEX64, HIER_COMPLEX128
};

// A value and its index, as in a C struct.
enum hier_pair { HIER_FLOAT_INT, HIER_DOUBLE_INT, HIER_LONG_INT, HIER_SHORT_INT, HIER_TWO_INTS, HIER_TWO_FLOATS, HIER_TWO_DOUBLES };

enum hier_op { HIER_SUM, HIER_AVG, HIER_PROD, HIER_MIN, HIER_MAX, HIER_AND, HIER_OR, HIER_XOR };

// Opening and closing a group

struct hier_options {
	int64_t rank;
	int64_t size;
	const int64_t *world_ranks; // each rank's number in the program's world, which errors and the log use; NULL for the world itself
	const char *job;            // the same for all groups of the job
	const char *name;
	const char *timeout;        // a value of HIER_TIMEOUT, or NULL or empty for the environment's
	int64_t is_patient;         // if not 0, calls after joining time out only if a timeout was set explicitly
	int64_t may_be_launched;    // if not 0, and `hiercoll run` has numbered the ranks alike, they meet as its job, which new ranks can join
	hier_group settings_from;   // if not 0, that group's job-wide settings hold for this one too
	struct hier_layer *layer;   // NULL unless another library serves some of the calls; it must last until hierClose
};

// hierOpen starts to join the group's other ranks. Meanwhile the caller gets rank 0's address with hierGetRootInfo, and gives it to the
// other ranks' hierSetRootInfo. hierJoined waits up to milliseconds, and reports whether joining has ended, in success or failure.
hier_group hierOpen(struct hier_options *options);
int64_t hierGetRootInfo(hier_group group, char *into, int64_t limit);
void hierSetRootInfo(hier_group group, char *info);
bool hierJoined(hier_group group, int64_t milliseconds);

// hierShrink starts to make a group of the ranks in kept. Wait for it with hierJoined.
hier_group hierShrink(hier_group group, int64_t size, int64_t *kept);
void hierRename(hier_group group, char *name);
void hierSetTimeout(hier_group group, int64_t microseconds);
void hierAbort(hier_group group, char *cause);
void hierClose(hier_group group);

// Errors. The first breaks the group, and all later calls repeat it.

enum hier_error_kind {
	HIER_OK, HIER_ERROR_SYSTEM, HIER_ERROR_INVALID, HIER_ERROR_MISMATCH, HIER_ERROR_TIMEOUT, HIER_ERROR_ABORTED,
	HIER_ERROR_LEFT,      // a rank has closed the group
	HIER_ERROR_DIED,      // a rank's process has ended without closing the group
	HIER_ERROR_HOST_LOST,
	HIER_ERROR_LINK_CUT,
	HIER_ERROR_CLOSED     // this rank has closed the group
};

// All ranks in an error are world ranks.
struct hier_error {
	// The caller sets these.
	char *text; // as in "Allreduce: rank 1: timed out: ...", with a NUL
	int64_t text_limit;
	int64_t *ranks; // the culprit, and any others that are as much to blame
	int64_t ranks_limit;
	const char *timeout_name; // what the text calls the timeout, or NULL for HIER_TIMEOUT
	// hierFailure sets these, and fills in text and ranks.
	int64_t kind;
	int64_t rank_count;
};

// hierFailure reports whether the group has failed. The error may be NULL.
bool hierFailure(hier_group group, struct hier_error *error);

// Training that outlives its ranks

struct hier_place {
	int64_t rank;
	int64_t size;
	int64_t epoch;  // how often the world has been replaced
	int64_t newest; // the ID of the rank that joined last
};

// hierLostRanks returns how many world ranks the group is known to have lost, and gives up to limit of them. If it has had no such failure, it returns -1.
int64_t hierLostRanks(hier_group group, int64_t *into, int64_t limit);
// hierIsOutsider reports whether the group is a new rank's, which joins the others only in hierRecover.
bool hierIsOutsider(hier_group group);
// hierRecover starts to make a world of the survivors and the new ranks. It first closes all other groups. Wait for it with hierJoined.
hier_group hierRecover(hier_group world);
// hierGrow is collective. It returns a world with the new ranks, or 0 if none waits or the call has failed.
hier_group hierGrow(hier_group world);
void hierPlace(hier_group group, struct hier_place *place);
// hierFindRoot is collective. It returns the first rank with most grows, and then most steps, or -1 for an error. A rank with no state gives -1 for both.
int64_t hierFindRoot(hier_group group, int64_t grows, int64_t steps);

// Collectives. The functions that return bool return false for an error.

struct hier_call {
	int64_t kind;
	int64_t type;
	int64_t op;
	int64_t root;
	void *dst; // Bcast has only this buffer
	int64_t dst_bytes;
	const void *src;
	int64_t src_bytes;
	int64_t *counts; // NULL unless the counts vary by rank: one count for each rank in dst, then one for each rank in src
};

struct hier_request {
	hier_group group;
	int64_t microseconds; // the timeout, or 0 for the group's
	int64_t call_count;
	struct hier_call call; // the first; any others follow it in memory
};

// hierRun makes a request's calls on the caller's thread. No other thread's call on the group runs between them.
bool hierRun(struct hier_request *request);
// hierRunOnGPU is hierRun for GPU memory; device is the CUDA device ordinal. It queues the calls on a stream, and returns at once, except
// that a group's first meets the other ranks. If a call fails later, its floats come out as NaN, and hierFailure and later calls report why.
bool hierRunOnGPU(struct hier_request *request, int64_t device, uintptr_t stream);
// hierIsCapturing reports whether a stream's work goes into a CUDA graph.
bool hierIsCapturing(hier_group group, int64_t device, uintptr_t stream);
// hierCurrent returns the number of the request in progress, or of the last if a GPU is still at it. That counts from 1, and is 0 for none.
int64_t hierCurrent(hier_group group);

// hierAlloc is collective, and bytes must be at least 1. It returns NULL for an error.
void *hierAlloc(hier_group group, int64_t bytes);
void hierFree(void *address);

// Messages

enum hier_message_state { HIER_UNDER_WAY, HIER_SUCCEEDED, HIER_FAILED };

// hierStartMessage starts a send or a receive. A receive's buffer may be longer than the message, and its negative peer means any source.
// Unless device is negative, the memory is a GPU's, and the message ends once the peer has made its call and the copies are queued on the stream.
int64_t hierStartMessage(hier_group group, bool sends, int64_t peer, int64_t tag, int64_t type, void *address, int64_t bytes, int64_t device, uintptr_t stream);
// hierAwaitMessage returns a hier_message_state. It waits without limit if microseconds is negative.
int64_t hierAwaitMessage(hier_group group, int64_t message, int64_t microseconds);
// hierForgetMessage is called once for a message that has ended. It returns the sender of a receive that has succeeded, or else -1.
int64_t hierForgetMessage(int64_t message);

// Counters and the log

struct hier_stats {
	int64_t calls;
	int64_t bytes_sent;
	int64_t messages;
	int64_t operations;
	int64_t waited_ns;
	int64_t waited_for_arrival_ns;
	int64_t bytes_saved;
};

void hierStats(hier_group group, struct hier_stats *stats);
void hierLog(hier_group group, char *text);

// Signals

// hierPrepareThread makes room for signal handlers on the thread's Go stack. Call it, with signals blocked, before a thread's first hierRun.
void hierPrepareThread(void);
// hierInterrupts returns how many SIGINTs there have been: see interrupt.c.
long hierInterrupts(void);
// hierInterruptCount is that count as of now. A collective reads it directly, since a call would cost too much.
extern volatile long hierInterruptCount;

// Sharing a communicator with MPI, which serves some of its calls

enum hier_route {
	HIER_SERVED,
	HIER_PASSED,
	HIER_UNSUPPORTED, // passed to MPI because the core lacks its operation or type; its count is in bytes
	HIER_INVALID      // passed to MPI, which reports bad arguments in its own way; it has no count
};

// A signature is what all ranks of a call must agree on.
struct hier_signature {
	int64_t count; // of elements in one block
	int32_t root;
	uint8_t kind, dtype, op, route;
};

#define HIER_LOGGED_CALLS 64

// A log has the latest collectives on one communicator. The thread in the call writes it, and any goroutine reads it.
// The writer stores call n in calls[n % HIER_LOGGED_CALLS], then n + 1 in begun with release order. It updates ended when the call returns.
struct hier_log {
	uint64_t begun, ended;
	struct hier_signature calls[HIER_LOGGED_CALLS];
};

struct hier_layer {
	// A collective calls progress on the caller's thread while it waits: the awaited rank may be blocked on this rank's pending MPI messages.
	void (*progress)(void);
	// The core calls raise, on one of its own threads, with the error's text if a call is stuck in MPI because the ranks' calls differ.
	void (*raise)(struct hier_layer *layer, char *text);
	struct hier_log log;
};

// A network is MPI's messages among a group's ranks. Each function is as in transport.Lender, and returns a negative number for an error.
struct hier_network {
	int64_t (*send)(struct hier_network *network, int64_t *request, int to, int tag, const void *data, int bytes);
	int64_t (*probe)(struct hier_network *network, int from, int tag);
	int64_t (*receive)(struct hier_network *network, int from, int tag, void *into, int bytes);
};

// hierOfferNetwork is collective, and comes before hierPolicy. World is 0 for the world itself. The network must last until hierClose.
bool hierOfferNetwork(hier_group group, hier_group world, struct hier_network *network);

// A policy is the same on all ranks of a group, except for what they record.
struct hier_policy {
	int64_t least_bytes[HIER_KINDS]; // MPI serves smaller calls,
	int64_t most_bytes[HIER_KINDS];  // and larger ones
	bool adopts_at_once;             // set up other communicators at their first call, without waiting for enough work
	bool serves_nothing;
	bool logs_counts, records_calls;
};

// A record is one of the program's collectives, for the debug log and the trace.
struct hier_record {
	const char *name, *communicator;
	int64_t ranks, bytes, root; // the last two are negative where they are not known
	hier_group served_by;       // or else 0, and then why says why MPI had it
	const char *why;
	int64_t nanoseconds; // it has just ended
};

void hierRecord(hier_group world, struct hier_record *record);

// hierPolicy fills in the group's policy. Call it only after the group has joined.
void hierPolicy(hier_group group, bool is_open_mpi, bool has_devices, struct hier_policy *policy);

#ifdef __cplusplus
}
#endif
