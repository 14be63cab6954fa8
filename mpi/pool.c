// The groups that the core has, beside the world's.
//
// Setting one up takes milliseconds, so a group outlives its communicator, and the next with the same ranks takes it over.
// Unless threads may call MPI at once, those communicators even share it: all ranks must make their blocking collectives in one order anyway.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "layer.h"

// The same on all ranks.
bool shares_groups;

// A session has a thread level of its own.
bool has_sessions;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct group *pool[MAX_GROUPS];             // under lock, as are the groups' users
static struct group being_opened = {.users = 1}; // holds a slot

static bool is_idle(const struct group *g) { return g->users == 0 && g->layer.log.ended == g->layer.log.begun; }

// use_kept returns this rank's latest group of a communicator's ranks that the communicator may use, or NULL.
static struct group *use_kept(MPI_Comm comm) {
	int size, *world_ranks = world_ranks_of(comm, &size);
	struct group *found = NULL;
	pthread_mutex_lock(&lock);
	for (int i = 0; i < MAX_GROUPS; i++) {
		struct group *g = pool[i];
		if (g == NULL || g->size != size || g->error_code != MPI_SUCCESS || !((shares_groups && !has_sessions) || is_idle(g))) continue;
		if (memcmp(g->world_ranks, world_ranks, size * sizeof *world_ranks) == 0 && (found == NULL || g->serial > found->serial)) found = g;
	}
	if (found != NULL) found->users++;
	pthread_mutex_unlock(&lock);
	free(world_ranks);
	return found;
}

void return_group(struct group *g) {
	pthread_mutex_lock(&lock);
	g->users--;
	pthread_mutex_unlock(&lock);
}

// hold_slot returns a slot for a new group, or NULL. If none is free and one is needed, it closes a group that no communicator uses.
// To do so always would cost a set-up for each communicator of a program that goes through many sets of ranks. A broken group's messages may still come.
static struct group **hold_slot(bool is_needed) {
	struct group **slot = NULL, *evicted = NULL;
	pthread_mutex_lock(&lock);
	for (int i = 0; i < MAX_GROUPS; i++) {
		if (pool[i] == NULL || (slot == NULL && is_needed && is_idle(pool[i]) && pool[i]->error_code == MPI_SUCCESS)) slot = &pool[i];
	}
	if (slot != NULL) evicted = *slot, *slot = &being_opened;
	pthread_mutex_unlock(&lock);
	if (evicted != NULL) close_group(evicted);
	return slot;
}

// take_group is collective. It returns a group for a communicator, or NULL if some rank has no room. If one is needed, a warning then says so.
struct group *take_group(struct communicator *c, MPI_Comm comm, bool is_needed) {
	struct group *g = use_kept(comm);
	int serial = g != NULL ? g->serial : 0, least[] = {serial, -serial};
	REAL(Allreduce)(MPI_IN_PLACE, least, 2, MPI_INT, MPI_MIN, comm);
	if (least[0] > 0 && least[0] == -least[1]) {
		c->identity = ++g->takers;
		return g;
	}
	if (g != NULL) return_group(g);

	struct group **slot = hold_slot(is_needed);
	bool all_have_room = slot != NULL;
	if (!is_needed) REAL(Allreduce)(MPI_IN_PLACE, &all_have_room, 1, MPI_C_BOOL, MPI_LAND, comm);
	g = is_needed || all_have_room ? open_group(c, comm, slot != NULL ? slot - pool : 0, slot != NULL ? NULL : "too many other communicators are being served; free those that are no longer used") : NULL;
	pthread_mutex_lock(&lock);
	if (slot != NULL) *slot = g;
	pthread_mutex_unlock(&lock);
	return g;
}

void close_pool(void) {
	for (int i = 0; i < MAX_GROUPS; i++) {
		if (pool[i] != NULL) close_group(pool[i]);
	}
}
