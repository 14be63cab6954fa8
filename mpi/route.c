// Whether a call is served or passed on to MPI.
#include <limits.h>
#include <stdatomic.h>

#include "layer.h"

enum {
	// Towards adoption, a call counts as one unit of work, plus one for every BYTES_PER_WORK bytes.
	BYTES_PER_WORK = 64 << 10,
	// The signatures of the world's first calls are checked however small they are, so that ranks which disagree from the start get an error.
	CHECKED_CALLS = 64,
	MAX_CHECKED_BYTES = 1 << 20,
};

static struct shortcut shortcuts[HIER_KINDS]; // of the world

// describe fills in what the ranks must agree on. A call that reduces nothing is described in bytes, since each rank may have a datatype of its own.
static void describe(struct call *call) {
	const struct kind *kind = &kinds[call->kind];
	struct hier_signature *described = &call->described;
	*described = (struct hier_signature){.kind = call->kind, .dtype = HIER_UINT8};
	if (!measure(call)) {
		described->route = HIER_INVALID, call->why_passed = "its arguments are bad";
		return;
	}
	described->root = call->root;
	if (has_equal_counts(call->kind)) described->count = kind->send.blocks == ONE_BLOCK && kind->recv.blocks == ONE_BLOCK ? call->bytes : call->bytes / call->size;
	if (call->bytes == 0 && call->kind != HIER_BARRIER) {
		described->route = HIER_PASSED, call->why_passed = "it has no data";
	} else if (!kind->reduces && call->bytes > INT_MAX) {
		described->route = HIER_PASSED, call->why_passed = "MPI could not pack so long a datatype, if a rank has one";
	} else if (kind->reduces && !describe_reduction(call, call->send.buffer.type)) {
		described->route = HIER_UNSUPPORTED, call->why_passed = "hiercoll lacks its operation or its type";
	} else if (kind->reduces && described->count > 0) {
		described->count = call->send.buffer.count;
	}
}

static void begin_call(struct call *call, struct group *g, struct hier_signature described) {
	uint64_t number = g->layer.log.begun;
	call->group = g, g->comm = call->comm;
	atomic_thread_fence(memory_order_release); // a reader that sees this entry change must see begun too
	g->layer.log.calls[number % HIER_LOGGED_CALLS] = described;
	__atomic_store_n(&g->layer.log.begun, number + 1, __ATOMIC_RELEASE);
}

// any_is_on_device is a vote, since one rank's buffer may be on a GPU while another's is not.
static bool any_is_on_device(struct call *call) {
	uint8_t any = (call->send.bytes > 0 && is_on_device(&call->send.buffer)) || (call->recv.bytes > 0 && is_on_device(&call->recv.buffer));
	call->has_failed = !run_in_core(call->group->number, &(struct hier_call){HIER_ALLREDUCE, HIER_UINT8, HIER_OR, 0, &any, 1, &any, 1, NULL});
	return !call->has_failed && any;
}

static bool has_shortcut(enum hier_kind kind) { return kind == HIER_ALLREDUCE || kind == HIER_REDUCE || kind == HIER_BCAST; }

// leave_shortcut caches a call on the world that is too short to serve. It skips derived types, whose handles can be freed and reused.
static void leave_shortcut(const struct call *call) {
	const struct buffer *b = &call->recv.buffer;
	if (!has_shortcut(call->kind) || is_recording || !is_predefined(b->type)) return;
	struct shortcut *s = &shortcuts[call->kind];
	*s = (struct shortcut){b->type, call->op, (world.group->policy.least_bytes[call->described.kind] - 1) / (call->bytes / b->count), call->described};
	s->described.count /= b->count;
}

// takes_shortcut returns true only if choose would pass the call to MPI. It then logs the call as choose would.
static bool takes_shortcut(struct call *call) {
	if (!has_shortcut(call->kind) || call->comm != MPI_COMM_WORLD || world.group == NULL) return false;
	const struct shortcut *s = &shortcuts[call->kind];
	const struct buffer *b = &call->recv.buffer;
	if (b->count <= 0 || b->count > s->most_count || b->type != s->type || call->op != s->op) return false;
	if (call->root != s->described.root || !has_plain_buffers(call)) return false;
	struct hier_signature described = s->described;
	described.count *= b->count;
	begin_call(call, world.group, described);
	return true;
}

static bool pays(const struct call *call, const struct group *g) {
	int64_t bytes = call->bytes < 0 ? 0 : call->bytes;
	return bytes >= g->policy.least_bytes[call->described.kind] && bytes <= g->policy.most_bytes[call->described.kind];
}

static bool pass(struct call *call, const char *why) {
	call->why_passed = call->why_passed ?: why;
	return false;
}

static bool choose(struct call *call) {
	struct communicator *c = communicator_of(call->comm);
	if (c == NULL) return pass(call, "its communicator has one rank, or two groups");
	call->rank = c->rank, call->size = c->size, call->value_bytes = 0;
	describe(call);
	struct hier_signature *described = &call->described;
	if (world.group->policy.serves_nothing) return pass(call, "HIER_MPI is none");
	if (call->bytes == 0 && described->route == HIER_PASSED) return false; // it stays out of the log, since MPI lets a rank skip it

	// The world's policy holds for every communicator, since one that is not yet adopted has none.
	bool is_servable = described->route == HIER_SERVED, is_wanted = is_servable && pays(call, world.group);
	if (is_wanted && c->group == NULL) adopt_if_it_pays(c, call->comm, 1 + call->bytes / BYTES_PER_WORK, !has_exact_result(described));
	if (c->group == NULL) return pass(call, is_wanted ? "its communicator is not set up" : "MPI is faster at this size");
	is_wanted = is_wanted && pays(call, c->group);
	bool is_checked = is_servable && !is_wanted && c->group == world.group && world.group->layer.log.begun < CHECKED_CALLS && call->bytes >= 0 && call->bytes <= MAX_CHECKED_BYTES;
	if (is_servable && !is_wanted && !is_checked) {
		described->route = HIER_PASSED;
		if (c == &world && world.group->layer.log.begun >= CHECKED_CALLS) leave_shortcut(call);
	}
	begin_call(call, c->group, *described);
	call->identity = c->identity;
	if (described->route != HIER_SERVED) return pass(call, "MPI is faster at this size");

	if (job_has_devices && call->kind != HIER_BARRIER && any_is_on_device(call)) {
		call->why_passed = "a rank's buffer is on a GPU";
	} else if (is_checked && !has_exact_result(described) && !call->has_failed) { // its later repeats will get MPI's bits, so it must too
		check_signature(call);
		if (!call->has_failed) call->why_passed = "MPI is faster at this size";
	}
	if (call->why_passed == NULL) return true;
	struct hier_log *log = &c->group->layer.log;
	__atomic_store_n(&log->calls[(log->begun - 1) % HIER_LOGGED_CALLS].route, HIER_PASSED, __ATOMIC_RELAXED); // in case it hangs there
	return false;
}

// A call that is passed on may take under half a microsecond, so this is compiled as one function.
__attribute__((flatten, noinline)) static bool begin_and_choose(struct call *call) {
	call->bytes = -1, call->why_passed = NULL, call->has_failed = call->is_logical = false;
	if (is_recording) call->began = begin_record();
	return choose(call);
}

bool is_served(struct call *call) { return !__builtin_expect(takes_shortcut(call), true) && begin_and_choose(call); }

// end_call records the call, marks it as ended in the log, and returns result.
int end_call(struct call *call, int result) {
	if (call->began != 0) record(call, result);
	if (call->group != NULL) __atomic_store_n(&call->group->layer.log.ended, call->group->layer.log.begun, __ATOMIC_RELAXED);
	call->group = NULL, call->began = 0;
	return result;
}
