// Which of MPI's communicators the core adopts, and when.
//
// To adopt a communicator is to give it a group of the core's. MPI_COMM_WORLD is adopted in MPI_Init, and so are its duplicates where they can share
// its group. Any other is adopted once its calls suggest that set-up will pay off; an attribute counts them. Its ranks make the same calls, so their counts agree.
#include <stdatomic.h>
#include <stdlib.h>

#include "layer.h"

// Work is counted in small calls.
enum { FIRST_VOTE = 64 };

struct communicator world;

// All communicators that can never be adopted have this as their attribute.
static struct communicator left_to_mpi;

static int attribute_key;
static MPI_Comm silent_comm; // only progress probes it; it carries no messages

static atomic_uint_least64_t freed_count;

// progress moves MPI's messages. It runs on a thread that is inside a collective, so any thread level allows it.
void progress(void) {
	int found;
	PMPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, silent_comm, &found, MPI_STATUS_IGNORE);
}

static void discard(struct communicator *c) {
	if (c == &left_to_mpi || c == &world || c == NULL) return;
	if (c->group != NULL && world.group != NULL) return_group(c->group);
	free(c);
}

// MPI_Comm_free may run the program's delete callbacks after the layer's, and they may still make collective calls, or free other
// communicators. So each thread keeps a stack of the communicators that it is freeing, which keeps their state after the attribute is gone.
static _Thread_local struct freeing {
	MPI_Comm comm;
	struct communicator *state;
	bool is_forgotten; // forget has run; MPICH defers the callbacks while a request is pending
	struct freeing *outer;
} *innermost;

static struct freeing *freeing_of(MPI_Comm comm) {
	struct freeing *f = innermost;
	while (f != NULL && f->comm != comm) f = f->outer;
	return f;
}

static int forget(MPI_Comm comm, int key, void *attribute, void *extra) {
	(void)key, (void)extra;
	struct freeing *f = freeing_of(comm);
	freed_count++;
	if (f != NULL) {
		f->is_forgotten = true;
	} else {
		discard(attribute);
	}
	return MPI_SUCCESS;
}

// inherit gives a copy of the world the world's group. All ranks copy a communicator in one order, so they agree on the copy's identity with no message.
static int inherit(MPI_Comm comm, int key, void *extra, void *attribute, void *copied, int *is_copied) {
	(void)comm, (void)key, (void)extra;
	struct communicator *parent = attribute;
	*is_copied = shares_groups && parent->group != NULL && parent->group == world.group;
	if (!*is_copied) return MPI_SUCCESS;
	struct communicator *copy = *(struct communicator **)copied = allocate(sizeof *copy);
	*copy = (struct communicator){.rank = world.rank, .size = world.size, .group = world.group, .identity = (parent->identity * 65599 + ++parent->copies) % INT32_MAX};
	world.group->users++;
	return MPI_SUCCESS;
}

// start_communicators adopts the world, unless some rank has an obstacle: a text that says why it cannot.
void start_communicators(const char *obstacle) {
	int level;
	PMPI_Query_thread(&level);
	bool any[] = {job_has_devices, level == MPI_THREAD_MULTIPLE};
	REAL(Allreduce)(MPI_IN_PLACE, any, 2, MPI_C_BOOL, MPI_LOR, MPI_COMM_WORLD);
	job_has_devices = any[0], shares_groups = !any[1];
	PMPI_Comm_dup(MPI_COMM_WORLD, &silent_comm); // probing a copy of MPI_COMM_SELF would not make MPICH poll other ranks
	PMPI_Comm_dup(MPI_COMM_WORLD, &lent_comm);
	PMPI_Comm_set_errhandler(lent_comm, MPI_ERRORS_RETURN);
	struct group *g = open_group(&world, MPI_COMM_WORLD, MAX_GROUPS, obstacle);
	if (g == NULL) return;
	PMPI_Comm_create_keyval(inherit, forget, &attribute_key, NULL);
	PMPI_Comm_set_attr(MPI_COMM_WORLD, attribute_key, &world);
	world.group = g, is_recording = g->policy.logs_counts || g->policy.records_calls;
}

void stop_communicators(void) {
	close_pool();
	close_group(world.group);
	world.group = NULL, is_recording = false;
	REAL(Comm_free)(&silent_comm);
	REAL(Comm_free)(&lent_comm);
	PMPI_Comm_delete_attr(MPI_COMM_WORLD, attribute_key);
	PMPI_Comm_free_keyval(&attribute_key);
}

static struct communicator *attach(MPI_Comm comm) {
	struct communicator *c = &left_to_mpi;
	int is_inter, size;
	PMPI_Comm_test_inter(comm, &is_inter);
	PMPI_Comm_size(comm, &size);
	if (!is_inter && size > 1) {
		c = allocate(sizeof *c);
		*c = (struct communicator){.size = size, .next_vote = world.group->policy.adopts_at_once ? 1 : FIRST_VOTE};
		PMPI_Comm_rank(comm, &c->rank);
	}
	PMPI_Comm_set_attr(comm, attribute_key, c);
	return c;
}

static struct communicator *look_up(MPI_Comm comm) {
	// Cache the last lookup, which costs as much as a small call gains. MPI may reuse a freed handle, so any free invalidates the cache.
	static _Thread_local struct {
		MPI_Comm comm;
		struct communicator *found;
		uint64_t freed_count;
	} last;
	uint64_t freed = freed_count;
	if (last.found == NULL || last.comm != comm || last.freed_count != freed) {
		const struct freeing *f = freeing_of(comm);
		if (f != NULL) return f->state; // not cached, since freed_count would not show when the handle is reused
		struct communicator *c;
		int has_attribute;
		if (PMPI_Comm_get_attr(comm, attribute_key, &c, &has_attribute) != MPI_SUCCESS) return NULL;
		last.comm = comm, last.found = has_attribute ? c : attach(comm), last.freed_count = freed;
	}
	return last.found;
}

static bool may_be_served(MPI_Comm comm) { return world.group != NULL && world.size > 1 && comm != MPI_COMM_NULL && comm != MPI_COMM_SELF; }

// communicator_of returns the layer's state for comm, or NULL if MPI serves all its calls.
struct communicator *communicator_of(MPI_Comm comm) {
	if (!may_be_served(comm)) return NULL;
	struct communicator *c = comm == MPI_COMM_WORLD ? &world : look_up(comm);
	return c == &left_to_mpi ? NULL : c;
}

// free_communicator frees comm with release, which is PMPI_Comm_free or PMPI_Comm_disconnect.
int free_communicator(MPI_Comm *comm, int (*release)(MPI_Comm *)) {
	if (comm != NULL) freed_in_call = *comm;
	if (comm == NULL || *comm == MPI_COMM_WORLD || !may_be_served(*comm)) return release(comm);
	struct freeing f = {.comm = *comm, .state = look_up(*comm), .outer = innermost};
	innermost = &f;
	int result = release(comm);
	innermost = f.outer;
	if (f.is_forgotten) discard(f.state);
	return result;
}

// adopt_if_it_pays adds a call's work to the total, and tries to adopt the communicator each time that has doubled. A call whose
// bits depend on who serves it is the last chance: its repeats must get the same bits, so whoever serves it keeps the communicator.
__attribute__((noinline)) void adopt_if_it_pays(struct communicator *c, MPI_Comm comm, uint64_t work, bool is_last_chance) {
	c->work += work;
	if (c->next_vote == UINT64_MAX || (c->work < c->next_vote && !is_last_chance)) return;
	c->next_vote = UINT64_MAX;
	if (!is_within_world(comm)) return; // processes that were spawned or connected may not have the layer, and would not vote
	bool is_needed = world.group->policy.adopts_at_once;
	c->group = take_group(c, comm, is_needed);
	if (!is_needed && !is_last_chance) c->next_vote = 2 * c->work;
}
