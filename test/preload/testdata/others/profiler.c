// A profiler: it counts MPI_Allreduce, and passes it on under its PMPI_ name.
#include <mpi.h>
#include <stdio.h>

static int calls;

int MPI_Init_thread(int *argc, char ***argv, int required, int *provided) { return PMPI_Init_thread(argc, argv, required, provided); }

int MPI_Allreduce(const void *send, void *recv, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
	calls++;
	return PMPI_Allreduce(send, recv, count, type, op, comm);
}

int MPI_Finalize(void) {
	printf("the profiler saw %d\n", calls);
	return PMPI_Finalize();
}
