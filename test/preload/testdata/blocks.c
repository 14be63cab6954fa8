// The calls that have a block for each rank, held to MPI's own results.
#include "program.h"

enum { MAX_RANKS = 8 };

// A layout places each rank's block in a buffer.
struct layout {
	int counts[MAX_RANKS], at[MAX_RANKS];
};

// lay_out puts blocks one after the other, or backwards and with gaps.
static void lay_out(struct layout *l, bool is_scattered) {
	for (int i = 0, end = 0; i < size; i++) {
		int block = is_scattered ? size - 1 - i : i;
		l->at[block] = end, end += l->counts[block] + 3 * is_scattered;
	}
}

// between is how many elements two ranks exchange. Some exchange none.
static int between(int from, int to, int count, int turn) { return (from + to + turn) % 4 == 0 ? 0 : count + from + to; }

static void compare_equal_blocks(int count, MPI_Datatype type, int root, bool in_place, int room, const char *label) {
	bool root_in_place = in_place && rank == root;
	BOTH(Alltoall, room, room, in_place ? MPI_IN_PLACE : input, count, type, out, count, type, WORLD);
	BOTH(Gather, room, room, root_in_place ? MPI_IN_PLACE : input, count, type, rank == root ? out : NULL, count, type, root, WORLD);
	BOTH(Scatter, room, room, rank == root ? input : NULL, count, type, root_in_place ? MPI_IN_PLACE : out, count, type, root, WORLD);
	servable += 3;
}

static void compare_varying_blocks(int count, MPI_Datatype type, int root, bool in_place, int room, int turn, const char *label) {
	struct layout each, sent, received;
	for (int i = 0; i < size; i++) {
		each.counts[i] = between(i, 0, count, turn);
		received.counts[i] = between(i, rank, count, turn) * (in_place ? 1 : 1 + (i < rank));
		sent.counts[i] = between(rank, i, count, turn) * (in_place ? 1 : 1 + (rank < i));
	}
	lay_out(&each, turn / 2 % 2), lay_out(&sent, turn % 5 < 2), lay_out(&received, turn / 2 % 2);
	bool is_root = rank == root;
	int own = each.counts[rank], *counts = is_root ? each.counts : NULL, *at = is_root ? each.at : NULL;
	const void *send = in_place ? MPI_IN_PLACE : input;
	BOTH(Alltoallv, room, room, send, sent.counts, sent.at, type, out, received.counts, received.at, type, WORLD);
	BOTH(Allgatherv, room, room, send, own, type, out, each.counts, each.at, type, WORLD);
	BOTH(Gatherv, room, room, is_root ? send : input, own, type, is_root ? out : NULL, counts, at, type, root, WORLD);
	BOTH(Scatterv, room, room, is_root ? input : NULL, counts, at, type, in_place && is_root ? MPI_IN_PLACE : out, own, type, root, WORLD);
	BOTH(Reduce_scatter, room, in_place ? own * (int)sizeof(int) : room, send, out, each.counts, MPI_INT, MPI_SUM, WORLD);
	servable += 5;
}

void blocks(void) {
	MPI_Datatype spaced;
	MPI_Type_create_resized(MPI_INT, 0, 8, &spaced);
	MPI_Type_commit(&spaced);
	for (int i = 0; i < ROOM / 4; i++) ((int *)input)[i] = i * 16 + rank;
	for (int turn = 0; turn < 60; turn++) {
		int count = (int[]){1, 7, 300, 5000, 40000}[turn % 5], room = 16 * (count + 2 * size + 3) * size;
		MPI_Datatype type = (turn / 4 + rank) % 3 == 0 ? spaced : MPI_INT;
		char label[32];
		snprintf(label, sizeof label, "turn %d", turn);
		compare_equal_blocks(count, type, turn / 3 % size, turn % 2, room, label);
		compare_varying_blocks(count, type, turn / 3 % size, turn % 2, room, turn, label);
	}
	MPI_Type_free(&spaced);
}
