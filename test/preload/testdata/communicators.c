// Scenarios with other communicators, threads, and MPI's own messages.
#include <dirent.h>
#include <pthread.h>

#include "program.h"

enum { LARGE = 1 << 20, SERVED = 2000 }; // in ints

void outstanding_messages(void) {
	int *data = calloc(LARGE, sizeof *data), arrived = 0;
	MPI_Request request = MPI_REQUEST_NULL;

	// Rank 1 comes to the collective only once rank 0, which waits in it, has done its part of a send, and then of a receive.
	for (int turn = 1; turn <= 4; turn++) {
		bool first_sends = turn % 2;
		data[LARGE - 1] = rank == !first_sends ? turn : 0;
		if (rank == 0 && first_sends) MPI_Isend(data, LARGE, MPI_INT, 1, 0, WORLD, &request);
		if (rank == 0 && !first_sends) MPI_Irecv(data, LARGE, MPI_INT, 1, 0, WORLD, &request);
		if (rank == 1 && turn > 2) usleep(100000); // long enough for rank 0 to stop yielding
		if (rank == 1 && first_sends) MPI_Recv(data, LARGE, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
		if (rank == 1 && !first_sends) MPI_Ssend(data, LARGE, MPI_INT, 0, 0, WORLD);
		sum_on(WORLD, SERVED);
		MPI_Wait(&request, MPI_STATUS_IGNORE);
		CHECK(rank > 1 || data[LARGE - 1] == turn, "turn %d gave %d", turn, data[LARGE - 1]);
	}

	// Rank 0 always comes last, so it never waits, and it calls nothing but the collective.
	if (rank == 0) MPI_Irecv(data, 1, MPI_INT, 1, 0, WORLD, &request);
	if (rank == 1) MPI_Issend(data, 1, MPI_INT, 0, 0, WORLD, &request);
	for (int flags[128] = {0}; !flags[0];) {
		if (rank == 0) usleep(2000);
		if (rank == 1) MPI_Test(&request, &arrived, MPI_STATUS_IGNORE);
		flags[0] = arrived;
		MPI_Allreduce(MPI_IN_PLACE, flags, 128, MPI_INT, MPI_MAX, WORLD);
	}
	MPI_Wait(&request, MPI_STATUS_IGNORE);
	free(data);
}

static int descriptors(void) {
	int count = 0;
	DIR *folder = opendir("/proc/self/fd");
	while (readdir(folder) != NULL) count++;
	closedir(folder);
	return count;
}

// short_lived makes communicators that each have as many calls as the argument says.
void short_lived(void) {
	int calls = atoi(argument), before = 0;
	for (int i = 0; i < 4000 / calls; i++) {
		MPI_Comm comm;
		i % 2 ? MPI_Comm_dup(WORLD, &comm) : MPI_Comm_split(WORLD, 0, -rank, &comm);
		for (int call = 0; call < calls; call++) sum_on(comm, SERVED);
		MPI_Comm_free(&comm);
		if (i == 1) before = descriptors();
	}
	CHECK(descriptors() <= before, "%d descriptors, and %d before", descriptors(), before);
}

static int sum_at_the_end(MPI_Comm self, int key, void *comm, void *extra) {
	(void)self, (void)key, (void)extra;
	if (rank != 0) sum_on(*(MPI_Comm *)comm, SERVED);
	return MPI_SUCCESS;
}

static void use_long(MPI_Comm comm) {
	for (int call = 0; call < 70; call++) sum_on(comm, SERVED);
}

// long_lived needs 4 ranks.
void long_lived(void) {
	static MPI_Comm half, copy, inter, many[35];
	MPI_Comm_split(WORLD, rank % 2, -rank, &half);
	MPI_Comm_set_name(half, "half");
	use_long(half);
	MPI_Comm_dup(half, &copy); // it must not inherit the attribute
	sum_on(copy, SERVED);
	MPI_Comm_free(&copy);
	sum_on(half, SERVED);

	MPI_Intercomm_create(half, 0, WORLD, rank % 2 ? 2 : 3, 0, &inter);
	for (int call = 0; call < 70; call++) {
		int own[SERVED] = {rank}, theirs[SERVED];
		MPI_Allreduce(own, theirs, SERVED, MPI_INT, MPI_SUM, inter);
		CHECK(theirs[0] == (rank % 2 ? 2 : 4), "the other group's sum is %d", theirs[0]);
	}
	MPI_Comm_free(&inter);

	// The even ranks use up their places first, so the last communicators have ranks with a place and ranks with none.
	for (int i = 0; i < 35; i++) {
		if (i >= 30 || rank % 2 == 0) MPI_Comm_dup(i < 30 ? half : WORLD, &many[i]), use_long(many[i]);
	}

	// MPI_Finalize runs this callback, whose call rank 0 makes before it.
	int key;
	MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, sum_at_the_end, &key, NULL);
	MPI_Comm_set_attr(MPI_COMM_SELF, key, &half);
	if (rank == 0) sum_on(half, SERVED);
}

// Unlike a sum, this shows the order of a communicator's ranks.
static void gather_ranks(MPI_Comm comm) {
	int own, all[size];
	MPI_Comm_rank(comm, &own);
	MPI_Allgather(&own, 1, MPI_INT, all, 1, MPI_INT, comm);
	for (int i = 0; i < size; i++) CHECK(all[i] == i, "block %d is from rank %d", i, all[i]);
}

static int gather_on_copying(MPI_Comm comm, int key, void *extra, void *value, void *copy, int *is_copied) {
	(void)key, (void)extra, (void)value, (void)copy;
	gather_ranks(comm);
	*is_copied = false;
	return MPI_SUCCESS;
}

// gather_on_deleting frees a library's inner communicator between two calls, if it is given one.
static int gather_on_deleting(MPI_Comm comm, int key, void *inner, void *extra) {
	(void)key, (void)extra;
	gather_ranks(comm);
	if (inner != NULL) MPI_Comm_free(inner);
	gather_ranks(comm);
	return MPI_SUCCESS;
}

// callbacks makes calls from those of attributes, which are set before the layer's on some ranks and after it on
// others. MPI gives each communicator the handle of the last, whose ranks were in another order.
void callbacks(void) {
	int key;
	MPI_Comm_create_keyval(gather_on_copying, gather_on_deleting, &key, NULL);
	for (int turn = 0; turn < 8; turn++) {
		MPI_Comm comm, inner;
		bool sets_first = turn < 4 || (rank + turn) % 2;
		MPI_Comm_split(WORLD, 0, turn % 2 ? rank : -rank, &comm);
		if (sets_first) MPI_Comm_set_attr(comm, key, &inner);
		for (int call = 0; call < turn % 3; call++) gather_ranks(comm);
		if (!sets_first) MPI_Comm_set_attr(comm, key, &inner);
		MPI_Comm_dup(comm, &inner);
		MPI_Comm_set_attr(inner, key, NULL);
		turn == 2 ? MPI_Comm_disconnect(&comm) : MPI_Comm_free(&comm);
	}

	// A pending request keeps a communicator alive past MPI_Comm_free.
	MPI_Comm comm;
	MPI_Request request;
	MPI_Comm_dup(WORLD, &comm);
	gather_ranks(comm);
	MPI_Ibarrier(comm, &request);
	MPI_Comm_free(&comm);
	sum_on(WORLD, SERVED);
	MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void *use_and_free(void *comm) {
	for (int call = 0; call < 300; call++) sum_on(*(MPI_Comm *)comm, call % 50 ? SERVED : 100000);
	MPI_Comm_free(comm);
	return NULL;
}

void threads(void) {
	enum { THREADS = 3 };
	MPI_Comm comms[THREADS];
	pthread_t running[THREADS];
	for (int i = 0; i < THREADS; i++) MPI_Comm_dup(WORLD, &comms[i]);
	for (int i = 0; i < THREADS; i++) pthread_create(&running[i], NULL, use_and_free, &comms[i]);
	use_long(WORLD);
	for (int i = 0; i < THREADS; i++) pthread_join(running[i], NULL);
}

// spawn merges the world with a child that does not have the layer.
void spawn(void) {
	MPI_Comm inter, merged;
	MPI_Comm_get_parent(&inter);
	if (inter == MPI_COMM_NULL) {
		MPI_Comm_spawn("env", (char *[]){"-u", "LD_PRELOAD", program, "spawn", NULL}, 1, MPI_INFO_NULL, 0, WORLD, &inter, MPI_ERRCODES_IGNORE);
	}
	MPI_Intercomm_merge(inter, size == 1, &merged);
	use_long(merged);
	sum_on(WORLD, SERVED);
	MPI_Comm_free(&merged);
	MPI_Comm_disconnect(&inter);
}

void session(void) {
	static MPI_Session opened;
	static MPI_Comm comm = MPI_COMM_NULL;
	bool is_first = comm == MPI_COMM_NULL;
	if (is_first) {
		MPI_Group group;
		MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &opened);
		MPI_Group_from_session_pset(opened, "mpi://WORLD", &group);
		MPI_Comm_create_from_group(group, "test", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
		MPI_Group_free(&group);
	}
	use_long(comm);
	if (!is_first) MPI_Comm_free(&comm), MPI_Session_finalize(&opened);
}
