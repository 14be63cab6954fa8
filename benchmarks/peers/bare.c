// The bare loop: what two pinned processes can do with no library and no checks. It times each of its
// methods as mpi.c times a collective, on float32, and prints "time BYTES MICROSECONDS" for the fastest.
// usage: bare private|shared COLLECTIVE float32 WARMUPS BYTES:CALLS...
// With "shared", each process maps the other's buffer, as with Alloc. With BARE_VERBOSE set, it shows every method.
#define _GNU_SOURCE
#include <math.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum collective { ALLREDUCE, BCAST, GATHER, ALLGATHER, ALLTOALL, PINGPONG, COLLECTIVES };
static const char *collectives[] = {"allreduce", "bcast", "gather", "allgather", "alltoall", "pingpong"};
enum method { LINES, STAGED, SLICED, READV, IN_PLACE, METHODS };
static const char *methods[] = {"lines", "staged", "sliced", "readv", "in-place"};

enum { LINE_FLOATS = 14, MAX_LINES = 160, SLOT_FLOATS = 16384, SLOTS = 4 };
struct count { _Alignas(128) atomic_long value; };
struct line { _Alignas(64) float data[LINE_FLOATS]; atomic_long stamp; };

// What one process writes for the other.
static struct side {
    struct count barriers, written, read;
    _Alignas(128) struct line lines[2][MAX_LINES];
    _Alignas(4096) float slots[SLOTS][SLOT_FLOATS];
    const float *source;
    double median;
    pid_t pid;
} *mine, *theirs;

static enum collective collective;
static int rank, readv_works = 1;
static long barriers, stamps, written, read_so_far;
static float *buffer, *input, *their_buffer;

static void announce(struct count *count, long value) { atomic_store_explicit(&count->value, value, memory_order_release); }
static int reached(struct count *count, long value) { return atomic_load_explicit(&count->value, memory_order_acquire) >= value; }
static long least(long a, long b) { return a < b ? a : b; }

// Where both processes write, they trade sides on every turn. Each then writes the lines that it last read.
static struct side *to_write(long turn) { return turn & 1 ? theirs : mine; }
static struct side *to_read(long turn) { return turn & 1 ? mine : theirs; }

static void barrier(void) {
    barriers++;
    announce(&to_write(barriers)->barriers, barriers);
    while (!reached(&to_read(barriers)->barriers, barriers)) {}
}

static inline void deliver(float *restrict to, const float *restrict from, long n) {
    if (collective != ALLREDUCE) memcpy(to, from, n * sizeof *to);
    else for (long i = 0; i < n; i++) to[i] += from[i];
}

static void sum_to_both(float *restrict a, float *restrict b, long n) {
    for (long i = 0; i < n; i++) b[i] = a[i] += b[i];
}

// In each of the three ways to exchange n floats, out or in is NULL if the data goes one way.

// Every cache line has its own flag, so the reader fetches all of them at once.
static void exchange_lines(const float *out, float *in, long n) {
    long lines = (n + LINE_FLOATS - 1) / LINE_FLOATS, stamp = ++stamps;
    long turn = out && in ? stamp : 0, set = out && in ? 0 : stamp & 1;
    struct line *to = to_write(turn)->lines[set], *from = to_read(turn)->lines[set];
    for (long i = 0; out && i < lines; i++) {
        memcpy(to[i].data, out + i * LINE_FLOATS, sizeof to->data); // the buffers have room to spare
        atomic_store_explicit(&to[i].stamp, stamp, memory_order_release);
    }
    for (long missing = in != NULL; missing;) {
        missing = 0;
        for (long i = 0; i < lines; i++) missing |= atomic_load_explicit(&from[i].stamp, memory_order_acquire) ^ stamp;
    }
    for (long i = 0; in && i < n / LINE_FLOATS; i++) deliver(in + i * LINE_FLOATS, from[i].data, LINE_FLOATS);
    if (in) deliver(in + n / LINE_FLOATS * LINE_FLOATS, from[n / LINE_FLOATS].data, n % LINE_FLOATS);
}

// Chunks pass through a ring, so that copying in overlaps copying out.
static void exchange_staged(const float *out, float *in, long n) {
    long chunk = least(SLOT_FLOATS, out && in ? n : (n / 8 & ~15) + 1024);
    for (long at = 0; at < n; at += chunk) {
        long turn = out && in ? written / SLOTS : 0;
        if (out) {
            while (written >= SLOTS && !reached(&theirs->read, written - SLOTS + 1)) {}
            memcpy(to_write(turn)->slots[written % SLOTS], out + at, least(chunk, n - at) * sizeof *out);
            announce(&mine->written, ++written);
        }
        if (in) {
            while (!reached(&theirs->written, read_so_far + 1)) {}
            deliver(in + at, to_read(turn)->slots[read_so_far % SLOTS], least(chunk, n - at));
            announce(&mine->read, ++read_so_far);
        }
    }
}

// The kernel copies straight from the other process.
static void exchange_readv(const float *out, float *in, long n) {
    mine->source = out;
    barrier();
    struct iovec local = {in, n * sizeof *in}, remote = {(void *)theirs->source, n * sizeof *in};
    if (in && process_vm_readv(theirs->pid, &local, 1, &remote, 1, 0) < 0) readv_works = 0;
    barrier();
}

// Each process sums half of every chunk, for both.
static void allreduce_sliced(long n) {
    for (long at = 0; at < n; at += 2 * SLOT_FLOATS) {
        long length = least(2 * SLOT_FLOATS, n - at), half[] = {length / 2, length - length / 2}, slot = barriers / 2 % SLOTS;
        float *own = buffer + at + rank * half[0], *other = buffer + at + !rank * half[0];
        memcpy(mine->slots[slot], other, half[!rank] * sizeof *other);
        barrier();
        sum_to_both(own, theirs->slots[slot], half[rank]);
        barrier();
        memcpy(other, mine->slots[slot], half[!rank] * sizeof *other);
    }
}

static void allreduce_in_place(long n) {
    long first = n / 2 & ~15;
    barrier();
    sum_to_both(buffer + rank * first, their_buffer + rank * first, rank ? n - first : first);
    barrier();
}

static void run(enum method method, long n) {
    void (*exchange)(const float *, float *, long) = method == LINES ? exchange_lines : method == STAGED ? exchange_staged : exchange_readv;
    long block = n / 2;
    switch (collective) {
    case ALLREDUCE:
        if (method == SLICED) allreduce_sliced(n);
        else if (method == IN_PLACE) allreduce_in_place(n);
        else exchange(buffer, buffer, n);
        break;
    case BCAST: exchange(rank ? NULL : buffer, rank ? buffer : NULL, n); break;
    case GATHER:
        if (rank == 0) memcpy(buffer, input, block * sizeof *input);
        exchange(rank ? input : NULL, rank ? NULL : buffer + block, block);
        break;
    case ALLGATHER: exchange(buffer + rank * block, buffer + !rank * block, block); break;
    case ALLTOALL:
        memcpy(buffer + rank * block, input + rank * block, block * sizeof *input);
        exchange(input + !rank * block, buffer + !rank * block, block);
        break;
    default:
        for (int sender = 0; sender < 2; sender++) exchange(rank == sender ? input : NULL, rank == sender ? NULL : buffer, n);
    }
}

static int applies(enum method method, long n) {
    switch (method) {
    case LINES: return n < MAX_LINES * LINE_FLOATS;
    case STAGED: return collective != ALLREDUCE || n < 1 << 18;
    case SLICED: return collective == ALLREDUCE && n >= 256;
    case READV: return collective != ALLREDUCE && n >= 256;
    default: return collective == ALLREDUCE && their_buffer;
    }
}

static int is_right(long n) {
    for (long i = 0; i < n && (collective != GATHER || rank == 0); i++) {
        float want = collective == ALLREDUCE ? 3 : collective == BCAST ? 1 : collective == PINGPONG ? 2 - rank : 1 + (i >= n / 2);
        if (buffer[i] != want) return 0;
    }
    return 1;
}

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static double measure(enum method method, long n, int warmups, int calls) {
    double *times = calloc(warmups + calls, sizeof *times);
    float *filled = collective == ALLGATHER ? buffer + rank * (n / 2) : collective <= BCAST ? buffer : input;
    long length = collective == ALLGATHER || collective == GATHER ? n / 2 : n;
    memset(buffer, 0, n * sizeof *buffer);
    for (int i = 0; i < warmups + calls; i++) {
        for (long j = 0; j < length; j++) filled[j] = rank + 1;
        barrier();
        double start = microseconds();
        run(method, n);
        times[i] = microseconds() - start;
    }
    qsort(times + warmups, calls, sizeof *times, ascending);
    mine->median = method == READV && !readv_works ? INFINITY : times[warmups + calls / 2];
    free(times);
    if (isfinite(mine->median) && !is_right(n)) {
        fprintf(stderr, "bare: the method %s is wrong for %ld floats\n", methods[method], n);
        kill(theirs->pid, SIGKILL);
        exit(1);
    }
    barrier();
    double time = collective == BCAST || collective == GATHER ? fmax(mine->median, theirs->median) : (mine->median + theirs->median) / 2;
    barrier();
    return time;
}

static void *map(long bytes, int sharing) {
    void *memory = mmap(NULL, bytes + 4096, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) perror("bare: mmap"), exit(1);
    return memory;
}

static void bind_to_cpu(int index) {
    cpu_set_t allowed, one;
    sched_getaffinity(0, sizeof allowed, &allowed);
    CPU_ZERO(&one);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && index-- == 0) CPU_SET(cpu, &one);
    sched_setaffinity(0, sizeof one, &one);
}

int main(int argc, char **argv) {
    while (argc > 5 && collective < COLLECTIVES && strcmp(argv[2], collectives[collective])) collective++;
    int well_formed = argc > 5;
    for (int i = 5; i < argc; i++) well_formed &= strchr(argv[i], ':') && atoi(strchr(argv[i], ':') + 1) > 0;
    if (!well_formed || collective == COLLECTIVES || strcmp(argv[3], "float32")) {
        fputs("usage: bare private|shared COLLECTIVE float32 WARMUPS BYTES:CALLS...\n", stderr);
        return 2;
    }
    long longest = 0;
    for (int i = 5; i < argc; i++) longest = atol(argv[i]) > longest ? atol(argv[i]) : longest;
    int shared = !strcmp(argv[1], "shared");
    struct side *sides = map(2 * sizeof *sides, MAP_SHARED);
    float *buffers[] = {map(longest, shared ? MAP_SHARED : MAP_PRIVATE), map(longest, shared ? MAP_SHARED : MAP_PRIVATE)};
    input = map(longest, MAP_PRIVATE);
    pid_t child = fork();
    if (child < 0) return perror("bare: fork"), 1;
    rank = child == 0;
    if (rank) prctl(PR_SET_PDEATHSIG, SIGKILL);
    mine = &sides[rank], theirs = &sides[!rank], mine->pid = getpid();
    buffer = buffers[rank], their_buffer = shared ? buffers[!rank] : NULL;
    bind_to_cpu(rank);
    for (int i = 5; i < argc; i++) {
        long n = atol(argv[i]) / sizeof *buffer;
        if (collective >= GATHER && collective <= ALLTOALL) n -= n % 2;
        double best = INFINITY;
        for (enum method method = 0; method < METHODS; method++) {
            if (!applies(method, n)) continue;
            double time = measure(method, n, atoi(argv[4]), atoi(strchr(argv[i], ':') + 1));
            if (rank == 0 && getenv("BARE_VERBOSE")) printf("%s %.3f, ", methods[method], time);
            best = fmin(best, time);
        }
        if (rank == 0) printf("time %ld %.4f\n", atol(argv[i]), best);
    }
    if (rank == 0) wait(NULL);
}
