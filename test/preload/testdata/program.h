// An ordinary MPI program, with one scenario for each test. Its checks call MPI past the layer, so they are not counted.
#pragma once

#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD

#define CHECK(condition, ...)                                                                \
	do {                                                                                     \
		if (!(condition)) {                                                                  \
			printf("rank %d: %s:%d: %s is false: ", rank, __FILE__, __LINE__, #condition);   \
			printf(__VA_ARGS__);                                                             \
			puts("");                                                                        \
			PMPI_Abort(WORLD, 99);                                                           \
		}                                                                                    \
	} while (0)

// PLAIN is MPI's own function. The layer has taken over the PMPI_ name too.
#define PLAIN(name) ((__typeof__(MPI_##name) *)function_of_mpi("PMPI_" #name))
void *function_of_mpi(const char *name);

// BOTH makes a call through the layer and through MPI alone, into out.
#define BOTH(name, room, compared, ...)                                                      \
	do {                                                                                     \
		char *out = memcpy(got, input, room);                                                \
		MPI_##name(__VA_ARGS__);                                                             \
		out = memcpy(want, input, room);                                                     \
		PLAIN(name)(__VA_ARGS__);                                                            \
		CHECK(memcmp(got, want, compared) == 0, "%s of %s", #name, label);                   \
	} while (0)

enum { ROOM = 4 << 20 };
extern char input[ROOM], got[ROOM], want[ROOM];
extern int servable; // calls so far that the layer can serve

extern int rank, size;
extern char *program;
extern const char *argument;

// sum_on makes one Allreduce of so many ints, and checks it.
void sum_on(MPI_Comm comm, int count);

void reductions(void), datatypes(void), bad_arguments(void), devices(void), blocks(void), locations(void), repeats(void), aliased(void);
void outstanding_messages(void), short_lived(void), long_lived(void), callbacks(void), threads(void), spawn(void), session(void);
void mismatch(void), freeing_handler(void), late_rank(void), abort_job(void), signals(void), profiled(void), steps(void), crossed(void), urgent(void), survivors(void);
