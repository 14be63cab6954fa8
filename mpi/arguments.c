// What each kind of call sends and receives, and how much that is on this rank.
#include "layer.h"

#define ONE(party) {party, ONE_BLOCK}
#define EQUAL(party) {party, EQUAL_BLOCKS}
#define VARYING(party) {party, VARYING_BLOCKS}

const struct kind kinds[HIER_KINDS] = {
	[HIER_ALLREDUCE] = {"Allreduce", ONE(EVERY_RANK), ONE(EVERY_RANK), true},
	[HIER_REDUCE] = {"Reduce", ONE(EVERY_RANK), ONE(ROOT_RANK), true},
	[HIER_REDUCE_SCATTER] = {"Reduce_scatter_block", EQUAL(EVERY_RANK), ONE(EVERY_RANK), true},
	[HIER_REDUCE_SCATTER_V] = {"Reduce_scatter", VARYING(EVERY_RANK), ONE(EVERY_RANK), true},
	[HIER_SCAN] = {"Scan", ONE(EVERY_RANK), ONE(EVERY_RANK), true},
	[HIER_EXSCAN] = {"Exscan", ONE(EVERY_RANK), ONE(OTHER_RANKS), true},
	[HIER_BCAST] = {"Bcast", ONE(ROOT_RANK), ONE(OTHER_RANKS), false},
	[HIER_ALLGATHER] = {"Allgather", ONE(EVERY_RANK), EQUAL(EVERY_RANK), false},
	[HIER_ALLGATHER_V] = {"Allgatherv", ONE(EVERY_RANK), VARYING(EVERY_RANK), false},
	[HIER_GATHER] = {"Gather", ONE(EVERY_RANK), EQUAL(ROOT_RANK), false},
	[HIER_GATHER_V] = {"Gatherv", ONE(EVERY_RANK), VARYING(ROOT_RANK), false},
	[HIER_SCATTER] = {"Scatter", EQUAL(ROOT_RANK), ONE(EVERY_RANK), false},
	[HIER_SCATTER_V] = {"Scatterv", VARYING(ROOT_RANK), ONE(EVERY_RANK), false},
	[HIER_ALLTOALL] = {"Alltoall", EQUAL(EVERY_RANK), EQUAL(EVERY_RANK), false},
	[HIER_ALLTOALL_V] = {"Alltoallv", VARYING(EVERY_RANK), VARYING(EVERY_RANK), false},
	[HIER_BARRIER] = {"Barrier", ONE(NO_RANK), ONE(NO_RANK), false},
};

bool has_root(enum hier_kind kind) { return kinds[kind].send.party == ROOT_RANK || kinds[kind].recv.party == ROOT_RANK; }

bool has_equal_counts(enum hier_kind kind) { return kinds[kind].send.blocks != VARYING_BLOCKS && kinds[kind].recv.blocks != VARYING_BLOCKS; }

static int64_t number_at(const void *numbers, bool is_large, int index) {
	_Static_assert(sizeof(MPI_Count) == sizeof(MPI_Aint), "large counts and displacements are read alike");
	return is_large ? ((const MPI_Count *)numbers)[index] : ((const int *)numbers)[index];
}

MPI_Count count_of(const struct side *side, int block) {
	return side->varies ? number_at(side->varying.counts, side->varying.is_large, block) : side->buffer.count;
}

// block_of returns one block of a side, given how many elements the earlier blocks have.
struct buffer block_of(const struct side *side, int block, MPI_Count elements_before) {
	MPI_Aint lower_bound, extent = side->element_bytes;
	if (side->bytes > 0 && !is_predefined(side->buffer.type)) PMPI_Type_get_extent(side->buffer.type, &lower_bound, &extent);
	if (side->varies && side->varying.displacements != NULL) elements_before = number_at(side->varying.displacements, side->varying.is_large, block);
	return (struct buffer){(void *)((MPI_Aint)side->buffer.address + elements_before * extent), count_of(side, block), side->buffer.type};
}

static void take_shape(const struct call *call, struct side *side, struct shape shape) {
	bool is_used = shape.party == EVERY_RANK || shape.party == (call->rank == call->root ? ROOT_RANK : OTHER_RANKS);
	side->blocks = !is_used ? 0 : shape.blocks == ONE_BLOCK ? 1 : call->size;
	side->varies = is_used && shape.blocks == VARYING_BLOCKS;
	side->bytes = side->element_bytes = 0;
}

// add_up finds the bytes of a side, and reports whether its arguments are good.
static bool add_up(struct side *side) {
	const int64_t most = INT64_C(1) << 47; // more than a process can address
	if (side->blocks == 0) return true;
	if (side->buffer.address == MPI_IN_PLACE || (side->varies && side->varying.counts == NULL)) return false;
	for (int block = 0; block < (side->varies ? side->blocks : 1); block++) {
		int64_t count = count_of(side, block), bytes;
		if (count > 0 && side->element_bytes == 0) side->element_bytes = size_of(side->buffer.type); // with no elements, any type will do
		if (count < 0 || side->element_bytes < 0 || __builtin_mul_overflow(count, side->element_bytes, &bytes) || bytes > most) return false;
		side->bytes += side->varies ? bytes : bytes * side->blocks;
	}
	// A null address is MPI_BOTTOM, which only a derived datatype can make use of.
	return side->bytes == 0 || side->buffer.address != NULL || !is_dense(side->buffer.type);
}

// resolve_in_place points a side that is MPI_IN_PLACE to its data, which lie on the other side.
static bool resolve_in_place(struct call *call, struct side *side, struct side *other) {
	if (other->blocks == 0 && call->kind != HIER_EXSCAN) return false;
	if (kinds[call->kind].reduces) {
		side->buffer.address = other->buffer.address;
		return add_up(other) && add_up(side);
	}
	if (!add_up(other)) return false;
	if (side->blocks > 1) {
		*side = *other;
		return true;
	}
	side->buffer = block_of(other, call->rank, call->rank * other->buffer.count);
	return add_up(side);
}

// is_aliased reports whether MPI refuses a call for sending from where it receives. Open MPI lets some of those pass, so programs make them.
static bool is_aliased(const struct call *call) {
	const struct side *send = &call->send, *recv = &call->recv;
	if (send->bytes == 0 || recv->bytes == 0 || send->buffer.address == NULL) return false;
	if (IS_OPEN_MPI) return send->buffer.address == recv->buffer.address && (call->kind == HIER_REDUCE || (call->kind == HIER_ALLREDUCE && send->buffer.count > 1));
	if (send->varies && recv->varies && send->varying.counts != recv->varying.counts) return false;
	if (kinds[call->kind].reduces || send->blocks == recv->blocks) return send->buffer.address == recv->buffer.address;
	const struct side *one = send->blocks == 1 ? send : recv, *all = one == send ? recv : send;
	return one->buffer.type == all->buffer.type && one->buffer.address == block_of(all, call->rank, call->rank * all->buffer.count).address;
}

static int64_t own_block_bytes(const struct call *call, const struct side *side) {
	return count_of(side, side->blocks > 1 ? call->rank : 0) * side->element_bytes;
}

// measure fills in the call's sides, and its bytes. It returns false for bad arguments.
bool measure(struct call *call) {
	const struct kind *kind = &kinds[call->kind];
	struct side *send = &call->send, *recv = &call->recv;
	if (call->root < 0 || call->root >= call->size || (kind->reduces && call->op == MPI_OP_NULL)) return false;
	take_shape(call, send, kind->send);
	take_shape(call, recv, kind->recv);
	if (call->kind == HIER_REDUCE_SCATTER_V && send->varying.counts != NULL) recv->buffer.count = count_of(send, call->rank);
	call->drops_result = kind->send.party == ROOT_RANK && send->blocks > 1 && recv->buffer.address == MPI_IN_PLACE;
	bool is_in_place = kind->send.party == EVERY_RANK && send->buffer.address == MPI_IN_PLACE;
	if (call->drops_result ? !resolve_in_place(call, recv, send) : is_in_place ? !resolve_in_place(call, send, recv) : !add_up(send) || !add_up(recv) || is_aliased(call)) return false;
	if (send->blocks > 0 && recv->blocks > 0 && own_block_bytes(call, send) != own_block_bytes(call, recv)) return false;

	// The size must be one that every rank knows.
	const struct side *known = recv->blocks > 0 ? recv : send;
	if (call->kind == HIER_BARRIER) {
		call->bytes = 0;
	} else if (has_equal_counts(call->kind)) {
		call->bytes = known->bytes / known->blocks * (kind->send.blocks == ONE_BLOCK && kind->recv.blocks == ONE_BLOCK ? 1 : call->size);
	} else {
		call->bytes = call->kind == HIER_ALLGATHER_V ? recv->bytes : kind->reduces ? send->bytes : -1;
	}
	return true;
}

// has_plain_buffers is a quick check that is enough for measure to accept the buffers of a call with one block and a predefined type.
bool has_plain_buffers(const struct call *call) {
	const void *send = call->send.buffer.address, *recv = call->recv.buffer.address;
	if (call->kind == HIER_REDUCE && world.rank != call->root) return send != NULL && send != MPI_IN_PLACE;
	return recv != NULL && recv != MPI_IN_PLACE && (call->kind == HIER_BCAST || (send != NULL && send != recv));
}
