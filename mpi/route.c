// Whether a call is served or passed on to MPI.
#include <inttypes.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>

#include "layer.h"

static const struct {
	const char *name;
	bool reduces, has_root, has_blocks;
} kinds[HIER_KINDS] = {
	[HIER_ALLREDUCE] = {"Allreduce", .reduces = true},
	[HIER_REDUCE] = {"Reduce", .reduces = true, .has_root = true},
	[HIER_BCAST] = {"Bcast", .has_root = true},
	[HIER_ALLGATHER] = {"Allgather", .has_blocks = true},
	[HIER_REDUCE_SCATTER] = {"Reduce_scatter_block", .reduces = true, .has_blocks = true},
	[HIER_BARRIER] = {.name = "Barrier"},
};

enum {
	// Towards adoption, a call counts as one unit of work, plus one for every BYTES_PER_WORK bytes.
	BYTES_PER_WORK = 64 << 10,
	// The world's first calls are served however small, so that ranks which disagree from the start get an error and no wrong result.
	CHECKED_CALLS = 64,
};

static atomic_uint_least64_t served_calls[HIER_KINDS], passed_calls[HIER_KINDS];

static bool has_send_buffer(const struct call *call) { return call->kind != HIER_BCAST && call->send.address != MPI_IN_PLACE; }

static bool has_recv_buffer(const struct call *call, int rank) { return call->kind != HIER_REDUCE || rank == call->root; }

// A null address is MPI_BOTTOM, which only a derived datatype can make use of.
static bool has_address(const struct buffer *b) { return b->address != MPI_IN_PLACE && (__builtin_expect(b->address != NULL, true) || !is_dense(b->type)); }

static bool has_addresses(const struct call *call, int rank) {
	if (has_recv_buffer(call, rank) ? !has_address(&call->recv) : !has_send_buffer(call)) return false;
	return !has_send_buffer(call) || has_address(&call->send);
}

// has_data is false for a call that moves nothing, and for bad arguments: MPI reports those in its own way.
static bool has_data(struct call *call, const struct communicator *c) {
	call->block_bytes = bytes_in(&call->recv);
	if (call->block_bytes <= 0 || call->root < 0 || call->root >= c->size || (kinds[call->kind].reduces && call->op == MPI_OP_NULL)) return false;
	if (call->kind == HIER_ALLGATHER && has_send_buffer(call) && bytes_in(&call->send) != call->block_bytes) return false;
	return has_addresses(call, c->rank);
}

// describe fills in what the core is told, and returns the size of the call. Bcast and Allgather
// are described in bytes, since each rank may have a datatype of its own.
static int64_t describe(struct call *call, const struct communicator *c) {
	struct hier_signature *described = &call->described;
	int64_t bytes = call->block_bytes * (kinds[call->kind].has_blocks ? c->size : 1);
	*described = (struct hier_signature){.count = call->block_bytes, .root = call->root, .kind = call->kind, .dtype = HIER_UINT8};
	if (!kinds[call->kind].reduces) {
		if (bytes > INT_MAX) described->route = HIER_PASSED; // some rank may need MPI_Pack, whose sizes are ints
	} else if (describe_reduction(call->recv.type, call->op, described)) {
		described->count = call->recv.count;
	} else {
		described->route = HIER_UNSUPPORTED;
	}
	return bytes;
}

static void begin_call(struct call *call, struct communicator *c, struct hier_signature described) {
	uint64_t number = c->group->layer.log.begun;
	call->communicator = c;
	atomic_thread_fence(memory_order_release); // a reader that sees this entry change must see begun too
	c->group->layer.log.calls[number % HIER_LOGGED_CALLS] = described;
	__atomic_store_n(&c->group->layer.log.begun, number + 1, __ATOMIC_RELEASE);
}

// any_is_on_device is a vote, since one rank's buffer may be on a GPU while another's is not.
static bool any_is_on_device(struct call *call, const struct communicator *c) {
	struct hier_signature vote = {.count = 1, .kind = HIER_ALLREDUCE, .dtype = HIER_UINT8, .op = HIER_OR};
	uint8_t any = (has_send_buffer(call) && is_on_device(&call->send)) || (has_recv_buffer(call, c->rank) && is_on_device(&call->recv));
	call->has_failed = !run_in_core(c->group->number, &vote, &any, 1, &any, 1);
	return !call->has_failed && any;
}

// leave_shortcut caches a call on the world that is too short to serve. It skips derived types, whose handles can be freed and reused.
static void leave_shortcut(const struct call *call, int64_t bytes) {
	struct group *g = world.group;
	if (call->kind == HIER_BARRIER || call->kind == HIER_ALLGATHER || g->policy.logs_counts || !is_predefined(call->recv.type)) return;
	struct shortcut *s = &g->shortcuts[call->kind];
	*s = (struct shortcut){call->recv.type, call->op, (g->policy.least_bytes[call->kind] - 1) / (bytes / call->recv.count), call->described};
	s->described.count /= call->recv.count;
}

// takes_shortcut returns true only if choose would pass the call to MPI. It then logs the call as choose would.
static bool takes_shortcut(struct call *call) {
	if (call->comm != MPI_COMM_WORLD || world.group == NULL) return false;
	const struct shortcut *s = &world.group->shortcuts[call->kind];
	if (call->recv.count <= 0 || call->recv.count > s->most_count || call->recv.type != s->type || call->op != s->op) return false;
	if (call->root != s->described.root || !has_addresses(call, world.rank)) return false;
	struct hier_signature described = s->described;
	described.count *= call->recv.count;
	begin_call(call, &world, described);
	return true;
}

static bool choose(struct call *call) {
	struct communicator *c = communicator_of(call->comm);
	if (c == NULL || (call->kind != HIER_BARRIER && !has_data(call, c))) return false;
	int64_t bytes = describe(call, c);
	if (c != &world && call->described.route == HIER_SERVED) {
		// Use the world's policy as an estimate of this communicator's. A call that the policy would pass to MPI does not count towards adoption.
		if (bytes >= world.group->policy.least_bytes[call->kind]) adopt_if_it_pays(c, call->comm, 1 + bytes / BYTES_PER_WORK);
	}
	if (c->group == NULL) return false;
	bool is_checked = c == &world && c->group->layer.log.begun < CHECKED_CALLS;
	if (call->described.route == HIER_SERVED && bytes < c->group->policy.least_bytes[call->kind] && !is_checked) {
		call->described.route = HIER_PASSED;
		if (c == &world) leave_shortcut(call, bytes);
	}
	begin_call(call, c, call->described);
	if (call->described.route != HIER_SERVED) return false;
	if (!job_has_devices || call->kind == HIER_BARRIER || !any_is_on_device(call, c)) return true;
	struct hier_log *log = &c->group->layer.log;
	__atomic_store_n(&log->calls[(log->begun - 1) % HIER_LOGGED_CALLS].route, HIER_PASSED, __ATOMIC_RELAXED); // in case it hangs there
	return false;
}

// A call that is passed on may take under half a microsecond, so this is compiled as one function.
__attribute__((flatten, noinline)) static bool choose_and_count(struct call *call) {
	bool served = choose(call);
	if (world.group != NULL && world.group->policy.logs_counts) atomic_fetch_add_explicit(&(served ? served_calls : passed_calls)[call->kind], 1, memory_order_relaxed);
	return served;
}

bool is_served(struct call *call) { return !__builtin_expect(takes_shortcut(call), true) && choose_and_count(call); }

// end_call marks the call as ended in the log, and returns result.
int end_call(struct call *call, int result) {
	if (call->communicator != NULL) {
		struct hier_log *log = &call->communicator->group->layer.log;
		__atomic_store_n(&log->ended, log->begun, __ATOMIC_RELAXED);
	}
	return result;
}

void log_counts(void) {
	char details[MAX_TEXT / 2] = "", text[MAX_TEXT];
	uint64_t all_served = 0, all_passed = 0;
	for (int kind = 0, length = 0; kind < HIER_KINDS; kind++) {
		if (kinds[kind].name == NULL) continue;
		uint64_t served = served_calls[kind], passed = passed_calls[kind];
		all_served += served;
		all_passed += passed;
		length += snprintf(details + length, sizeof details - length, "%s %s %" PRIu64 " of %" PRIu64, length ? "," : "", kinds[kind].name, served, served + passed);
	}
	snprintf(text, sizeof text, "served %" PRIu64 " calls and passed %" PRIu64 " on to MPI:%s", all_served, all_passed, details);
	SHIELDED(core.hierLog(world.group->number, text));
}
