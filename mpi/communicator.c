// Which of MPI's communicators the core adopts, and when.
//
// To adopt a communicator is to set up a hiercoll group for it. MPI_COMM_WORLD is adopted in MPI_Init. Any other is adopted only after
// enough calls to suggest that set-up will pay off; an attribute counts them. Its ranks make the same calls, so their counts agree.
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "layer.h"

// Work is counted in small calls.
enum {
	FIRST_VOTE = 64,
	// Set-up takes some milliseconds, and a small call gains some tenths of a microsecond.
	REPAYING_WORK = 64 << 10,
	// When a communicator is freed before it has repaid its set-up, later ones need CAUTION times as much work to be adopted.
	CAUTION = 4,
	// Each adopted communicator takes a segment and a dozen descriptors.
	MAX_ADOPTED = 32,
};

struct communicator world;

// All communicators that can never be adopted have this as their attribute.
static struct communicator left_to_mpi;

static int attribute_key;
static MPI_Comm silent_comm; // only progress probes it; it carries no messages

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct communicator *adopted[MAX_ADOPTED]; // under lock; includes those being set up
static uint64_t least_work = FIRST_VOTE;          // under lock
static atomic_uint_least64_t freed_count;

// progress moves MPI's messages. It runs on a thread that is inside a collective, so any thread level allows it.
void progress(void) {
	int found;
	PMPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, silent_comm, &found, MPI_STATUS_IGNORE);
}

// replace finds old in adopted, and stores new in its slot. Either may be NULL, for a free slot. It reports whether old was found.
static bool replace(struct communicator *old, struct communicator *new) {
	int i = 0;
	pthread_mutex_lock(&lock);
	while (i < MAX_ADOPTED && adopted[i] != old) i++;
	if (i < MAX_ADOPTED) adopted[i] = new;
	pthread_mutex_unlock(&lock);
	return i < MAX_ADOPTED;
}

static void discard(struct communicator *c) {
	if (c == &left_to_mpi) return;
	if (c->group != NULL) {
		replace(c, NULL);
		// An error handler may free the communicator inside a call that went to MPI. end_call will still write to the log, so leak the memory.
		if (c->group->layer.log.ended != c->group->layer.log.begun) {
			SHIELDED(core.hierClose(c->group->number));
			return;
		}
		close_group(c);
		pthread_mutex_lock(&lock);
		if (c->work < REPAYING_WORK && least_work < REPAYING_WORK) least_work *= CAUTION;
		pthread_mutex_unlock(&lock);
	}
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

// start_communicators adopts the world, unless some rank has an obstacle: a text that says why it cannot.
void start_communicators(const char *obstacle) {
	PMPI_Comm_rank(MPI_COMM_WORLD, &world.rank);
	PMPI_Comm_size(MPI_COMM_WORLD, &world.size);
	PMPI_Allreduce(MPI_IN_PLACE, &job_has_devices, 1, MPI_C_BOOL, MPI_LOR, MPI_COMM_WORLD);
	if (!open_group(&world, MPI_COMM_WORLD, obstacle)) return;
	PMPI_Comm_dup(MPI_COMM_WORLD, &silent_comm); // probing a copy of MPI_COMM_SELF would not make MPICH poll other ranks
	PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, forget, &attribute_key, NULL);
}

void stop_communicators(void) {
	for (int i = 0; i < MAX_ADOPTED; i++) {
		if (adopted[i] != NULL) close_group(adopted[i]);
	}
	close_group(&world);
	PMPI_Comm_free(&silent_comm);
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
	if (comm == NULL || *comm == MPI_COMM_WORLD || !may_be_served(*comm)) return release(comm);
	struct freeing f = {.comm = *comm, .state = look_up(*comm), .outer = innermost};
	innermost = &f;
	int result = release(comm);
	innermost = f.outer;
	if (f.is_forgotten) discard(f.state);
	return result;
}

static bool is_enough(uint64_t work) {
	pthread_mutex_lock(&lock);
	bool enough = world.group->policy.adopts_at_once || work >= least_work;
	pthread_mutex_unlock(&lock);
	return enough;
}

// adopt_if_it_pays adds a call's work to the total. Each time the total has doubled, the ranks vote on adoption,
// because least_work and the number of free slots can differ between ranks.
__attribute__((noinline)) void adopt_if_it_pays(struct communicator *c, MPI_Comm comm, uint64_t work) {
	c->work += work;
	if (c->group != NULL || c->work < c->next_vote) return;
	c->next_vote = UINT64_MAX;
	if (!is_within_world(comm)) return; // processes that were spawned or connected may not have the layer, and would not vote

	bool has_place = is_enough(c->work) && replace(NULL, c), all_agree;
	PMPI_Allreduce(&has_place, &all_agree, 1, MPI_C_BOOL, MPI_LAND, comm);
	if (all_agree || world.group->policy.adopts_at_once) { // HIER_REPRODUCIBLE needs adoption, so let open_group warn of a refusal
		open_group(c, comm, has_place ? NULL : "too many other communicators are being served; free those that are no longer used");
	} else {
		c->next_vote = 2 * c->work;
	}
	if (has_place && c->group == NULL) replace(c, NULL);
}
