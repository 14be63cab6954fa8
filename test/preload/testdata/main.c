// usage: program SCENARIO [ARGUMENT]
#include <dlfcn.h>

#include "program.h"

int rank, size;
char *program;
const char *argument;

char input[ROOM], got[ROOM], want[ROOM];
int servable;

void *function_of_mpi(const char *name) {
	Dl_info mpi;
	dladdr(dlsym(RTLD_DEFAULT, "PMPI_Comm_rank"), &mpi);
	return dlsym(dlopen(mpi.dli_fname, RTLD_LAZY | RTLD_NOLOAD), name);
}

void sum_on(MPI_Comm comm, int count) {
	int own, ranks, *values = malloc(count * sizeof *values);
	MPI_Comm_rank(comm, &own);
	MPI_Comm_size(comm, &ranks);
	for (int i = 0; i < count; i++) values[i] = own + i;
	MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_INT, MPI_SUM, comm);
	for (int i = 0; i < count; i++) CHECK(values[i] == ranks * (ranks - 1) / 2 + ranks * i, "element %d is %d", i, values[i]);
	free(values);
}

static void one_sum(void) { sum_on(WORLD, 1000); }

int main(int argc, char **argv) {
#define SCENARIO(name) {#name, name}
	static const struct {
		const char *name;
		void (*run)(void);
	} scenarios[] = {
		SCENARIO(one_sum), SCENARIO(reductions), SCENARIO(datatypes), SCENARIO(bad_arguments), SCENARIO(devices),
		SCENARIO(outstanding_messages), SCENARIO(short_lived), SCENARIO(long_lived), SCENARIO(callbacks), SCENARIO(threads), SCENARIO(spawn), SCENARIO(session),
		SCENARIO(mismatch), SCENARIO(freeing_handler), SCENARIO(late_rank), SCENARIO(abort_job), SCENARIO(signals), SCENARIO(profiled), SCENARIO(steps),
		SCENARIO(blocks), SCENARIO(locations), SCENARIO(repeats), SCENARIO(aliased), SCENARIO(crossed), SCENARIO(urgent), SCENARIO(survivors),
	};
	size_t chosen = 0;
	while (strcmp(argv[1], scenarios[chosen].name) != 0) chosen++;
	program = argv[0], argument = argc > 2 ? argv[2] : "";
	setlinebuf(stdout);
	if (scenarios[chosen].run == session) session(); // before MPI_Init, and again after it
	int provided, wanted = scenarios[chosen].run == threads || strcmp(argument, "threaded") == 0 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE;
	MPI_Init_thread(&argc, &argv, wanted, &provided);
	MPI_Comm_rank(WORLD, &rank);
	MPI_Comm_size(WORLD, &size);
	CHECK(provided >= wanted, "level %d", provided);
	scenarios[chosen].run();
	if (servable > 0 && rank == 0) printf("servable %d\n", servable);
	MPI_Finalize();
	if (rank == 0) puts("done");
}
