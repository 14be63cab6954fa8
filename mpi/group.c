// Setting up the core's group for a communicator. The ranks meet through MPI, and all succeed or none does.
#include <ctype.h>
#include <limits.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "layer.h"

enum {
	// While the core starts, the ranks poll each other through MPI. Otherwise they would wait long for a rank that has failed.
	POLL_MILLISECONDS = 10,
	// The most polls before start-up fails, and how many more for each rank. A firewall that drops packets shows only as silence.
	MOST_POLLS = 1000,
	POLLS_PER_RANK = 2,
	MAX_ROOT_INFO = 16 << 10,
	NOBODY = INT_MAX,
};

// allocate aborts the job if it fails. It is for small allocations, without which this rank could not even report an error.
void *allocate(size_t bytes) {
	void *memory = calloc(1, bytes);
	if (memory == NULL) {
		fputs("hiercoll: out of memory\n", stderr);
		PMPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
	}
	return memory;
}

// world_ranks_of returns each rank's number in MPI_COMM_WORLD, or MPI_UNDEFINED. The caller frees it.
int *world_ranks_of(MPI_Comm comm, int *size) {
	MPI_Group group, world_group;
	PMPI_Comm_size(comm, size);
	int *world_ranks = allocate(2 * *size * sizeof(int)), *ranks = world_ranks + *size;
	for (int rank = 0; rank < *size; rank++) ranks[rank] = rank;
	PMPI_Comm_group(comm, &group);
	PMPI_Comm_group(MPI_COMM_WORLD, &world_group);
	PMPI_Group_translate_ranks(group, *size, ranks, world_group, world_ranks);
	PMPI_Group_free(&group);
	PMPI_Group_free(&world_group);
	return world_ranks;
}

// is_within_world needs no vote: if a communicator spans several worlds, every rank finds a member outside its own MPI_COMM_WORLD.
bool is_within_world(MPI_Comm comm) {
	int size, rank = 0, *world_ranks = world_ranks_of(comm, &size);
	while (rank < size && world_ranks[rank] != MPI_UNDEFINED) rank++;
	free(world_ranks);
	return rank == size;
}

// log_is_off reads HIER_LOG itself, because the core, which normally reads the settings, may have failed to load.
static bool log_is_off(void) {
	const char *level = getenv("HIER_LOG");
	while (level != NULL && *level != '\0' && !isalpha((unsigned char)*level)) level++;
	return level != NULL && strncasecmp(level, "off", 3) == 0;
}

void warn(const char *format, ...) {
	char text[MAX_TEXT];
	va_list values;
	va_start(values, format);
	vsnprintf(text, sizeof text, format, values);
	va_end(values);
	if (!log_is_off()) fprintf(stderr, "hiercoll: warning: %s\n", text);
}

enum verdict { ALL_READY, SOME_PENDING, SOME_FAILED };

// agree is collective, and combines the ranks' states. The lowest rank with an obstacle prints the warning, unless it has printed one before.
static enum verdict agree(const struct communicator *c, MPI_Comm comm, const char *obstacle, bool is_ready) {
	int least[] = {obstacle ? c->rank : NOBODY, is_ready};
	REAL(Allreduce)(MPI_IN_PLACE, least, 2, MPI_INT, MPI_MIN, comm);
	static atomic_flag has_warned = ATOMIC_FLAG_INIT;
	if (least[0] == c->rank && !atomic_flag_test_and_set(&has_warned)) {
		warn("MPI serves every call%s, because rank %d could not start hiercoll: %s", c == &world ? "" : " on one communicator", world.rank, obstacle);
	}
	return least[0] != NOBODY ? SOME_FAILED : least[1] ? ALL_READY : SOME_PENDING;
}

// The names under which the log, the trace and the status show a group. Rank 0 chooses them.
struct names {
	char job[64], group[MAX_NAME];
	int serial;
};

static struct names agree_on_names(const struct communicator *c, MPI_Comm comm) {
	static struct names of_world;
	static atomic_int serials;
	struct names names = of_world;
	int length = 0;
	names.serial = ++serials;
	if (c == &world) {
		struct timespec now;
		clock_gettime(CLOCK_REALTIME, &now);
		snprintf(names.job, sizeof names.job, "%d %lld.%ld", getpid(), (long long)now.tv_sec, now.tv_nsec);
		strcpy(names.group, "MPI_COMM_WORLD");
	} else if (c->rank == 0 && (PMPI_Comm_get_name(comm, names.group, &length), length == 0)) {
		snprintf(names.group, sizeof names.group, "communicator %d.%d", world.rank, names.serial);
	}
	REAL(Bcast)(&names, sizeof names, MPI_BYTE, 0, comm);
	if (c == &world) of_world = names;
	return names;
}

static bool has_joined(hier_group group, int milliseconds) {
	bool joined;
	SHIELDED(joined = core.hierJoined(group, milliseconds));
	return joined;
}

// share_root_info broadcasts rank 0's address and secret. It broadcasts an empty text if rank 0 has failed before it listened.
static void share_root_info(const struct communicator *c, MPI_Comm comm, hier_group group) {
	char *info = allocate(MAX_ROOT_INFO);
	int length = 0;
	for (bool has_ended = false; c->rank == 0 && length == 0 && !has_ended;) {
		has_ended = has_joined(group, 1);
		SHIELDED(length = core.hierGetRootInfo(group, info, MAX_ROOT_INFO - 1));
	}
	REAL(Bcast)(&length, 1, MPI_INT, 0, comm);
	REAL(Bcast)(info, length, MPI_CHAR, 0, comm);
	if (c->rank != 0 && length > 0) SHIELDED(core.hierSetRootInfo(group, info));
	free(info);
}

static bool await_start(const struct communicator *c, MPI_Comm comm, hier_group group) {
	enum verdict verdict = SOME_PENDING;
	for (int polls = 0; verdict == SOME_PENDING; polls++) {
		char failure[MAX_TEXT];
		bool joined = has_joined(group, POLL_MILLISECONDS);
		const char *obstacle = joined && copy_failure(group, failure) != HIER_OK ? failure : NULL;
		if (!joined && polls > MOST_POLLS + POLLS_PER_RANK * c->size) {
			obstacle = "the ranks did not reach each other in time; open the TCP ports between the nodes, or choose another network with HIER_IFACE";
		}
		verdict = agree(c, comm, obstacle, joined);
	}
	return verdict == ALL_READY;
}

static bool offer_network(const struct communicator *c, MPI_Comm comm, struct group *g) {
	char failure[MAX_TEXT];
	SHIELDED(core.hierOfferNetwork(g->number, c == &world ? 0 : world.group->number, &g->network.functions));
	return agree(c, comm, copy_failure(g->number, failure) != HIER_OK ? failure : NULL, true) == ALL_READY;
}

// open_group is collective. It returns a new group of a communicator's ranks, or NULL. An obstacle says why this rank cannot take part.
struct group *open_group(const struct communicator *c, MPI_Comm comm, int slot, const char *obstacle) {
	if (agree(c, comm, obstacle, true) == SOME_FAILED) return NULL;
	struct names names = agree_on_names(c, comm);
	struct group *g = allocate(sizeof *g);
	g->layer.progress = progress, g->layer.raise = raise_from_outside, g->comm = comm, g->serial = names.serial, g->users = 1;
	g->world_ranks = world_ranks_of(comm, &g->size);
	open_network(g, comm, slot);
	int64_t *wide_ranks = allocate(g->size * sizeof *wide_ranks);
	for (int rank = 0; rank < g->size; rank++) wide_ranks[rank] = g->world_ranks[rank];
	struct hier_options options = {
		.rank = c->rank, .size = g->size, .world_ranks = wide_ranks, .job = names.job, .name = names.group, .layer = &g->layer,
		.is_patient = true, // MPI's calls never time out
		.settings_from = c == &world ? 0 : world.group->number, // a variable may have reached only some of the world's ranks
	};
	SHIELDED(g->number = core.hierOpen(&options));
	free(wide_ranks);
	share_root_info(c, comm, g->number);
	if (!await_start(c, comm, g->number) || !offer_network(c, comm, g)) {
		close_group(g);
		return NULL;
	}
	SHIELDED(core.hierPolicy(g->number, IS_OPEN_MPI, job_has_devices, &g->policy));
	return g;
}

// close_group waits for no other rank.
void close_group(struct group *g) {
	SHIELDED(core.hierClose(g->number));
	free(g->network.slots);
	free(g->world_ranks);
	free(g);
}
