// Times an MPI collective by the method of `hiercoll bench`: in place, or from GATHER on with two buffers.
// usage: mpi COLLECTIVE TYPE WARMUPS BYTES:CALLS...   It prints "time BYTES MICROSECONDS" for each size.
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum collective { ALLREDUCE, REDUCE, BCAST, ALLGATHER, REDUCESCATTER, BARRIER, GATHER, ALLTOALL, PINGPONG, COLLECTIVES };
static const char *names[] = {"allreduce", "reduce", "bcast", "allgather", "reducescatter", "barrier", "gather", "alltoall", "pingpong"};
static enum collective collective;
static int rank, ranks, width;
static MPI_Datatype type;
static MPI_Op sum;

static float widen(uint16_t half) {
    union { uint32_t bits; float value; } x = {(uint32_t)half << 16};
    return x.value;
}

static uint16_t narrow(float value) {
    union { float value; uint32_t bits; } x = {value};
    return (x.bits + 0x7FFF + (x.bits >> 16 & 1)) >> 16;
}

// MPI has no bfloat16, so its users write this.
static void sum_bfloat16(void *in, void *inout, int *count, MPI_Datatype *unused) {
    (void)unused;
    const uint16_t *restrict a = in;
    uint16_t *restrict b = inout;
    for (int i = 0, n = *count; i < n; i++) b[i] = narrow(widen(a[i]) + widen(b[i]));
}

static void fill(void *buffer, long count, float value) {
    if (width == 2) for (long i = 0; i < count; i++) ((uint16_t *)buffer)[i] = narrow(value);
    if (width == 4) for (long i = 0; i < count; i++) ((float *)buffer)[i] = value;
    if (width == 8) for (long i = 0; i < count; i++) ((double *)buffer)[i] = value;
}

static double element(const void *buffer, long i) {
    return width == 2 ? widen(((uint16_t *)buffer)[i]) : width == 4 ? ((float *)buffer)[i] : ((double *)buffer)[i];
}

static int partner(void) { return (rank + ranks / 2) % ranks; }

static void run(char *buffer, const char *input, long count) {
    switch (collective) {
    case ALLREDUCE: MPI_Allreduce(MPI_IN_PLACE, buffer, count, type, sum, MPI_COMM_WORLD); break;
    case REDUCE: MPI_Reduce(rank ? buffer : MPI_IN_PLACE, rank ? NULL : buffer, count, type, sum, 0, MPI_COMM_WORLD); break;
    case BCAST: MPI_Bcast(buffer, count, type, 0, MPI_COMM_WORLD); break;
    case ALLGATHER: MPI_Allgather(MPI_IN_PLACE, 0, type, buffer, count / ranks, type, MPI_COMM_WORLD); break;
    case REDUCESCATTER: MPI_Reduce_scatter_block(MPI_IN_PLACE, buffer, count / ranks, type, sum, MPI_COMM_WORLD); break;
    case GATHER: MPI_Gather(input, count / ranks, type, buffer, count / ranks, type, 0, MPI_COMM_WORLD); break;
    case ALLTOALL: MPI_Alltoall(input, count / ranks, type, buffer, count / ranks, type, MPI_COMM_WORLD); break;
    case PINGPONG:
        if (rank < partner()) MPI_Send(input, count, type, partner(), 0, MPI_COMM_WORLD);
        MPI_Recv(buffer, count, type, partner(), 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank > partner()) MPI_Send(input, count, type, partner(), 0, MPI_COMM_WORLD);
        break;
    default: MPI_Barrier(MPI_COMM_WORLD);
    }
}

static void check(const char *buffer, long count) {
    long block = count / ranks, checked = collective == REDUCESCATTER ? block : (collective == REDUCE || collective == GATHER) && rank ? 0 : count;
    for (long i = 0; i < checked; i++) {
        double want = collective == BCAST ? 1 : collective == PINGPONG ? partner() % 4 + 1
            : collective == ALLGATHER || collective >= GATHER ? i / block % 4 + 1 : ranks / 4 * 10 + ranks % 4 * (ranks % 4 + 1) / 2;
        if (element(buffer, i) != want) {
            fprintf(stderr, "rank %d: element %ld is %g, not %g\n", rank, i, element(buffer, i), want);
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
    }
}

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static double measure(long bytes, int warmups, int calls) {
    long count = bytes / width;
    if (collective == ALLGATHER || collective == REDUCESCATTER || collective == GATHER || collective == ALLTOALL) count -= count % ranks;
    char *buffer = aligned_alloc(4096, (bytes / 4096 + 1) * 4096);
    char *input = aligned_alloc(4096, (bytes / 4096 + 1) * 4096);
    double *times = calloc(warmups + calls, sizeof *times);
    for (int i = 0; i < warmups + calls; i++) {
        if (collective == ALLGATHER) fill(buffer + count / ranks * rank * width, count / ranks, rank % 4 + 1);
        else if (collective >= GATHER) fill(input, collective == GATHER ? count / ranks : count, rank % 4 + 1);
        else fill(buffer, count, rank % 4 + 1);
        MPI_Barrier(MPI_COMM_WORLD);
        double start = microseconds();
        run(buffer, input, count);
        times[i] = microseconds() - start;
    }
    MPI_Barrier(MPI_COMM_WORLD);
    check(buffer, count);
    qsort(times + warmups, calls, sizeof *times, ascending);
    double median = times[warmups + calls / 2];
    int rooted = collective == REDUCE || collective == BCAST || collective == GATHER; // such a call is over when its slowest rank is done
    MPI_Allreduce(MPI_IN_PLACE, &median, 1, MPI_DOUBLE, rooted ? MPI_MAX : MPI_SUM, MPI_COMM_WORLD);
    free(buffer);
    free(input);
    free(times);
    return rooted ? median : median / ranks;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    while (argc > 4 && collective < COLLECTIVES && strcmp(argv[1], names[collective])) collective++;
    if (argc <= 4 || collective == COLLECTIVES) MPI_Abort(MPI_COMM_WORLD, 2);
    width = !strcmp(argv[2], "float64") ? 8 : !strcmp(argv[2], "bfloat16") ? 2 : 4;
    type = width == 8 ? MPI_DOUBLE : width == 2 ? MPI_UINT16_T : MPI_FLOAT;
    sum = MPI_SUM;
    if (width == 2) MPI_Op_create(sum_bfloat16, 1, &sum);
    for (int i = 4; i < argc; i++) {
        double time = measure(atol(argv[i]), atoi(argv[3]), atoi(strchr(argv[i], ':') + 1));
        if (rank == 0) printf("time %ld %.4f\n", atol(argv[i]), time);
    }
    MPI_Finalize();
}
