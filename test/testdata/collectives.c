// Writes a hash of each MPI call's output to FOLDER/RANK. mpi_test.go makes the same calls with hiercoll.
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static FILE *out;
static int n;
static int32_t *dst;

static void show(const char *name, int length) {
    uint32_t hash = 0;
    for (int i = 0; i < length; i++) hash = hash * 16777619 + (uint32_t)dst[i];
    fprintf(out, "%s %d: %d %u\n", name, n, length, hash);
}

static int count(int from, int to) { return (from * 2 + to) % 3 * n / 2; }

int main(int argc, char **argv) {
    const MPI_Comm world = MPI_COMM_WORLD;
    const MPI_Datatype type = MPI_INT32_T;
    int rank, ranks;
    char path[4096];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(world, &rank);
    MPI_Comm_size(world, &ranks);
    snprintf(path, sizeof path, "%s/%d", argv[1], rank);
    if (!(out = fopen(path, "w"))) MPI_Abort(world, 1);
    const int root = ranks - 2, sizes[] = {1, 500, 40000};
    for (int s = 0; s < 3; s++) {
        n = sizes[s];
        int32_t *src = calloc(n * ranks, 4);
        dst = calloc(n * ranks, 4);
        for (int i = 0; i < n * ranks; i++) src[i] = (rank * 7919 + i * 31) % 2003 - 1000;
        const MPI_Op ops[] = {MPI_SUM, MPI_MIN, MPI_MAX, MPI_BAND, MPI_BOR, MPI_BXOR};
        for (int o = 0; o < 6; o++) {
            MPI_Allreduce(src, dst, n, type, ops[o], world), show("Allreduce", n);
            MPI_Reduce(src, dst, n, type, ops[o], root, world), show("Reduce", rank == root ? n : 0);
            MPI_Reduce_scatter_block(src, dst, n, type, ops[o], world), show("ReduceScatter", n);
            MPI_Scan(src, dst, n, type, ops[o], world), show("Scan", n);
            MPI_Exscan(src, dst, n, type, ops[o], world), show("Exscan", rank ? n : 0);
        }
        memcpy(dst, src, 4 * n), MPI_Bcast(dst, n, type, root, world), show("Bcast", n);
        MPI_Allgather(src, n, type, dst, n, type, world), show("Allgather", n * ranks);
        MPI_Gather(src, n, type, dst, n, type, root, world), show("Gather", rank == root ? n * ranks : 0);
        MPI_Scatter(src, n, type, dst, n, type, root, world), show("Scatter", n);
        MPI_Alltoall(src, n, type, dst, n, type, world), show("Alltoall", n * ranks);
        MPI_Sendrecv(src, n, type, (rank + 1) % ranks, 0, dst, n, type, (rank + ranks - 1) % ranks, 0, world, MPI_STATUS_IGNORE), show("SendRecv", n);

        int given[ranks], got[ranks], all[ranks], given_at[ranks + 1], got_at[ranks + 1], all_at[ranks + 1];
        given_at[0] = got_at[0] = all_at[0] = 0;
        for (int r = 0; r < ranks; r++) {
            given_at[r + 1] = given_at[r] + (given[r] = count(rank, r));
            got_at[r + 1] = got_at[r] + (got[r] = count(r, rank));
            all_at[r + 1] = all_at[r] + (all[r] = count(r, root));
        }
        MPI_Alltoallv(src, given, given_at, type, dst, got, got_at, type, world), show("AlltoallV", got_at[ranks]);
        MPI_Allgatherv(src, all[rank], type, dst, all, all_at, type, world), show("AllgatherV", all_at[ranks]);
        MPI_Gatherv(src, all[rank], type, dst, all, all_at, type, root, world), show("GatherV", rank == root ? all_at[ranks] : 0);
        MPI_Scatterv(src, all, all_at, type, dst, all[rank], type, root, world), show("ScatterV", all[rank]);

        for (int i = 0; i < n; i++) dst[2 * i] = src[i] % 3, dst[2 * i + 1] = rank;
        MPI_Allreduce(MPI_IN_PLACE, dst, n, MPI_2INT, MPI_MINLOC, world), show("AllreduceFunc", 2 * n);
        free(src), free(dst);
    }
    fclose(out);
    MPI_Finalize();
}
