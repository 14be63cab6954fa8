// The start and the end of the layer.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "layer.h"

// check_abi exits if the layer was built for Open MPI and the program uses MPICH, or the reverse. Handles are pointers in one
// and integers in the other, so the layer could not even pass calls on.
static void check_abi(void) {
	const void *cursor = NULL;
	for (void *library; (library = next_library("libmpi", &cursor)) != NULL;) {
		bool is_open_mpi = dlsym(library, "ompi_mpi_comm_world") != NULL;
		if (dlsym(library, "PMPI_Init") != NULL && is_open_mpi != IS_OPEN_MPI) {
			fprintf(stderr, "hiercoll: the preloaded library was built for %s, but this program uses another MPI; "
				"build it again with MPICC set to the program's own mpicc\n", IS_OPEN_MPI ? "Open MPI" : "MPICH");
			exit(EXIT_FAILURE);
		}
	}
}

// finish is the last delete callback of MPI_COMM_SELF, which MPI_Finalize frees first. So the program's callbacks can still make collectives.
static int finish(MPI_Comm self, int key, void *value, void *extra) {
	(void)self, (void)key, (void)value, (void)extra;
	if (world.group->policy.logs_counts) log_counts();
	stop_communicators();
	return MPI_SUCCESS;
}

static int start(int result) {
	if (result != MPI_SUCCESS) return result;
	const char *obstacle = find_devices();
	learn_datatypes();
	start_communicators(obstacle ? obstacle : load_core());
	if (world.group != NULL) {
		int key;
		PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, finish, &key, NULL);
		PMPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
		PMPI_Comm_free_keyval(&key); // it lasts as long as the attribute
	}
	return result;
}

EXPORTED int MPI_Init(int *argc, char ***argv) {
	check_abi();
	return start(PMPI_Init(argc, argv));
}

EXPORTED int MPI_Init_thread(int *argc, char ***argv, int required, int *provided) {
	check_abi();
	return start(PMPI_Init_thread(argc, argv, required, provided));
}
