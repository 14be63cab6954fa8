// Counting, timing and tracing the program's collectives, whoever serves them.
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "layer.h"

// Whether this rank logs its counts, or records each call.
bool is_recording;

enum { MAX_TALLIES = 64 }; // more than MPI has collectives

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct tally {
	const char *name;
	uint64_t served, passed;
	int64_t nanoseconds;
} tallies[MAX_TALLIES]; // under lock, in order of first use

static uint64_t calls_alone; // under lock; on a communicator of one rank, where there is nothing to gain

// The communicator that this thread has freed since its call began, as an error handler may.
_Thread_local MPI_Comm freed_in_call;

static int64_t nanoseconds(void) {
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

int64_t begin_record(void) {
	freed_in_call = MPI_COMM_NULL;
	return nanoseconds();
}

// name_communicator gives the name from MPI_Comm_set_name, or else one from the handle, which tells it from this rank's others.
void name_communicator(MPI_Comm comm, char name[MAX_NAME]) {
	int length = 0;
	PMPI_Comm_get_name(comm, name, &length);
	if (length == 0) snprintf(name, MAX_NAME, "communicator %x", (unsigned)PMPI_Comm_c2f(comm));
}

static void add(struct hier_record *r, MPI_Comm comm, bool has_succeeded) {
	int ranks = 0;
	if (has_succeeded && comm != freed_in_call) PMPI_Comm_size(comm, &ranks);
	pthread_mutex_lock(&lock);
	calls_alone += ranks == 1;
	struct tally *t = tallies;
	while (t->name != NULL && strcmp(t->name, r->name) != 0) t++;
	t->name = r->name, t->nanoseconds += r->nanoseconds;
	++*(r->served_by != 0 ? &t->served : &t->passed);
	pthread_mutex_unlock(&lock);

	if (!world.group->policy.records_calls || ranks == 0) return;
	char name[MAX_NAME];
	name_communicator(comm, name);
	r->communicator = name, r->ranks = ranks;
	prepare_thread();
	core.hierRecord(world.group->number, r);
}

__attribute__((noinline)) void record(const struct call *call, int result) {
	add(&(struct hier_record){
		.name = kinds[call->kind].name, .bytes = call->bytes, .root = has_root(call->kind) ? call->root : -1,
		.served_by = call->why_passed == NULL ? call->group->number : 0, .why = call->why_passed, .nanoseconds = nanoseconds() - call->began,
	}, call->comm, result == MPI_SUCCESS);
}

// record_passed is for a function that hiercoll never serves. It returns result.
int record_passed(const char *name, MPI_Comm comm, int64_t began, int result) {
	add(&(struct hier_record){.name = name, .bytes = -1, .root = -1, .why = "hiercoll lacks this function", .nanoseconds = nanoseconds() - began}, comm, result == MPI_SUCCESS);
	return result;
}

static void log_line(char *text) { SHIELDED(core.hierLog(world.group->number, text)); }

// log_counts writes the time in each kind of call, and then the totals.
void log_counts(void) {
	char details[MAX_TEXT - 200] = "", text[MAX_TEXT];
	struct tally all = {0};
	size_t length = 0;
	for (const struct tally *t = tallies; t->name != NULL; t++) {
		all.served += t->served, all.passed += t->passed, all.nanoseconds += t->nanoseconds;
		snprintf(text, sizeof text, "%.6f s in %" PRIu64 " calls of MPI_%s", t->nanoseconds / 1e9, t->served + t->passed, t->name);
		log_line(text);
		length += snprintf(details + length, sizeof details - length, "%s %s %" PRIu64 " of %" PRIu64, length ? "," : ":", t->name, t->served, t->served + t->passed);
	}
	snprintf(text, sizeof text, "served %" PRIu64 " calls and passed %" PRIu64 " on to MPI (%" PRIu64 " with one rank), in %.6f s%s",
		all.served, all.passed, calls_alone, all.nanoseconds / 1e9, details);
	log_line(text);
}
