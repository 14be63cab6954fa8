// The start and the end of the layer.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "layer.h"

#ifdef MPI_ABI_VERSION
enum { IS_STANDARD_ABI = true };
#else
enum { IS_STANDARD_ABI = false };
#endif

// check_abi exits if the layer was built for another of the three ABIs than the program: Open MPI's, MPICH's and the standard one.
// Their handles differ, so the layer could not even pass calls on.
static void check_abi(void) {
	const void *cursor = NULL;
	for (void *library; (library = next_library("libmpi", &cursor)) != NULL;) {
		Dl_info file;
		if (!dladdr(dlsym(library, "PMPI_Comm_rank"), &file)) continue;
		bool is_standard = strstr(file.dli_fname, "/libmpi_abi") != NULL, is_open_mpi = dlsym(library, "ompi_mpi_comm_world") != NULL;
		if (is_standard != IS_STANDARD_ABI || (!is_standard && is_open_mpi != IS_OPEN_MPI)) {
			fprintf(stderr, "hiercoll: the preloaded library was built for %s, but this program uses another MPI; build it again with MPICC "
				"set to the program's own mpicc\n", IS_STANDARD_ABI ? "the standard ABI" : IS_OPEN_MPI ? "Open MPI" : "MPICH");
			exit(EXIT_FAILURE);
		}
	}
}

// A program under ULFM outlives its ranks by MPI's own errors and revocations, which a served call would not give or see.
static bool is_fault_tolerant(void) {
	const bool *in_open_mpi = dlsym(RTLD_NEXT, "ompi_ftmpi_enabled");
	const char *in_mpich = getenv("MPIR_CVAR_ENABLE_FT") ?: "0";
	return IS_OPEN_MPI ? in_open_mpi != NULL && *in_open_mpi : strchr("0nNfF", *in_mpich) == NULL;
}

// warn_of_later_tool names a profiler that comes after the layer, and so sees none of the calls that the layer takes over.
static void warn_of_later_tool(void) {
	Dl_info tool, mpi;
	if (dladdr(dlsym(RTLD_NEXT, "MPI_Allreduce"), &tool) && dladdr(REAL(Allreduce), &mpi) && tool.dli_fbase != mpi.dli_fbase) {
		warn("%s sees no collectives; put it before hiercoll in LD_PRELOAD, and both work", tool.dli_fname);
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
	if (result != MPI_SUCCESS || world.size > 0) return result;
	PMPI_Comm_rank(MPI_COMM_WORLD, &world.rank);
	PMPI_Comm_size(MPI_COMM_WORLD, &world.size);
	if (is_fault_tolerant()) { // with no vote, since a rank may be dead already
		if (world.rank == 0) warn("MPI serves every call, because its fault tolerance is on");
		return result;
	}
	if (world.rank == 0) warn_of_later_tool();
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

EXPORTED int PMPI_Init(int *argc, char ***argv) {
	check_abi();
	return start(REAL(Init)(argc, argv));
}

EXPORTED int PMPI_Init_thread(int *argc, char ***argv, int required, int *provided) {
	check_abi();
	return start(REAL(Init_thread)(argc, argv, required, provided));
}

// A tool that comes after the layer must still get to start.
#define NEXT(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

EXPORTED int MPI_Init(int *argc, char ***argv) {
	check_abi();
	return start(NEXT(MPI_Init)(argc, argv));
}

EXPORTED int MPI_Init_thread(int *argc, char ***argv, int required, int *provided) {
	check_abi();
	return start(NEXT(MPI_Init_thread)(argc, argv, required, provided));
}
