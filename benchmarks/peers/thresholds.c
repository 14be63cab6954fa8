// Prints MPI's time divided by the preloaded library's, for each collective and size. The two take turns in one job.
// usage: mpiexec -n N env LD_PRELOAD=libhiercoll-mpi.so HIER_MPI=all ./thresholds
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

enum { LONGEST = 2 << 20, MAX_RANKS = 1024, MAX_CALLS = 301 };
static const char *names[] = {"Allreduce", "Reduce", "Bcast", "Allgather", "Allgatherv", "Reduce_scatter_block", "Reduce_scatter", "Alltoall",
    "Alltoallv", "Gather", "Gatherv", "Scatter", "Scatterv", "Scan", "MINLOC", "Barrier"};
static double in[LONGEST / sizeof(double)], out[LONGEST / sizeof(double)];
static int ranks, counts[MAX_RANKS], at[MAX_RANKS];
static void *mpi;

#define PLAIN(name) ({ static __typeof__(MPI_##name) *found; found ?: (found = dlsym(mpi, "PMPI_" #name)); })
#define CALL(name, ...) (is_plain ? PLAIN(name) : MPI_##name)(__VA_ARGS__, MPI_COMM_WORLD)

static int run(int kind, bool is_plain, int count, int block) {
    MPI_Datatype t = MPI_DOUBLE;
    switch (kind) {
    case 0: return CALL(Allreduce, in, out, count, t, MPI_SUM);
    case 1: return CALL(Reduce, in, out, count, t, MPI_SUM, 0);
    case 2: return CALL(Bcast, in, count, t, 0);
    case 3: return CALL(Allgather, in, block, t, out, block, t);
    case 4: return CALL(Allgatherv, in, block, t, out, counts, at, t);
    case 5: return CALL(Reduce_scatter_block, in, out, block, t, MPI_SUM);
    case 6: return CALL(Reduce_scatter, in, out, counts, t, MPI_SUM);
    case 7: return CALL(Alltoall, in, block, t, out, block, t);
    case 8: return CALL(Alltoallv, in, counts, at, t, out, counts, at, t);
    case 9: return CALL(Gather, in, block, t, out, block, t, 0);
    case 10: return CALL(Gatherv, in, block, t, out, counts, at, t, 0);
    case 11: return CALL(Scatter, in, block, t, out, block, t, 0);
    case 12: return CALL(Scatterv, in, counts, at, t, out, block, t, 0);
    case 13: return CALL(Scan, in, out, count, t, MPI_SUM);
    case 14: return CALL(Allreduce, in, out, count / 2, MPI_DOUBLE_INT, MPI_MINLOC);
    default: return (is_plain ? PLAIN(Barrier) : MPI_Barrier)(MPI_COMM_WORLD);
    }
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

// speed_up compares the medians of the slowest rank.
static double speed_up(int kind, int bytes) {
    int count = bytes / sizeof *in, block = (count + ranks - 1) / ranks, calls = bytes > 1 << 16 ? 5 : bytes > 1 << 12 ? 31 : MAX_CALLS;
    double times[2][MAX_CALLS], medians[2];
    for (int rank = 0; rank < ranks; rank++) counts[rank] = block, at[rank] = rank * block;
    for (int call = 0; call < 2 * calls; call++) {
        for (int i = 0; i < count; i++) in[i] = call;
        PLAIN(Barrier)(MPI_COMM_WORLD);
        double began = MPI_Wtime();
        run(kind, call % 2, count, block);
        times[call % 2][call / 2] = MPI_Wtime() - began;
    }
    for (int side = 0; side < 2; side++) qsort(times[side], calls, sizeof(double), ascending), medians[side] = times[side][calls / 2];
    PLAIN(Allreduce)(MPI_IN_PLACE, medians, 2, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return medians[1] / medians[0];
}

int main(void) {
    int rank;
    Dl_info file;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    dladdr(dlsym(RTLD_DEFAULT, "PMPI_Comm_rank"), &file);
    mpi = dlopen(file.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    if (ranks > MAX_RANKS) MPI_Abort(MPI_COMM_WORLD, 2);
    for (int kind = -1; kind < (int)(sizeof names / sizeof *names); kind++) {
        if (rank == 0) printf("\n%-21s", kind < 0 ? "Bytes of all blocks" : names[kind]);
        for (int bytes = 16; bytes < LONGEST; bytes *= 4) {
            double value = kind < 0 ? bytes : speed_up(kind, bytes);
            if (rank == 0) printf(kind < 0 ? "%8.0f" : "%8.2f", value);
        }
    }
    if (rank == 0) puts("");
    MPI_Finalize();
}
