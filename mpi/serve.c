// A served call: its buffers become the contiguous bytes that the core works on.
#include <stdlib.h>
#include <string.h>

#include "layer.h"

// A rank that always arrives last never waits, so it would never progress its MPI messages. So every PROGRESS_EVERY-th call does.
enum { PROGRESS_EVERY = 16 };

// run takes NULL for a buffer that this rank does not use.
static void run(struct call *call, void *dst, const void *src) {
	int64_t block = call->block_bytes, all = block * call->communicator->size;
	int64_t dst_bytes = dst == NULL ? 0 : call->kind == HIER_ALLGATHER ? all : block, src_bytes = call->kind == HIER_REDUCE_SCATTER ? all : block;
	call->has_failed = !run_in_core(call->communicator->group->number, &call->described, dst, dst_bytes, src, src_bytes);
}

// give_up aborts the communicator after a local error. Otherwise the other ranks would wait for this rank for ever.
static void give_up(struct call *call, char *cause) {
	SHIELDED(core.hierAbort(call->communicator->group->number, cause));
	struct hier_signature barrier = {.kind = HIER_BARRIER}; // fails with the error that all ranks agree on
	call->has_failed = !run_in_core(call->communicator->group->number, &barrier, NULL, 0, NULL, 0);
}

static char *allocate_packed(struct call *call, int blocks) {
	char *packed = malloc(call->block_bytes * blocks);
	if (packed == NULL) give_up(call, "there is no memory for a packed copy of a derived datatype; use a contiguous buffer, or smaller calls");
	return packed;
}

// anchored returns a buffer for the same bytes whose address is not null: MPICH packs nothing at MPI_BOTTOM.
// If the datatype of the result differs from b's, the caller must free it.
static struct buffer anchored(struct buffer b) {
	static char anchor;
	if (b.address != NULL) return b;
	MPI_Datatype shifted;
	PMPI_Type_create_hindexed_block(1, b.count, &(MPI_Aint){-(MPI_Aint)&anchor}, b.type, &shifted);
	PMPI_Type_commit(&shifted);
	return (struct buffer){&anchor, 1, shifted};
}

// pack copies a block into contiguous bytes, in type signature order. On a homogeneous cluster, MPI_Pack gives exactly those bytes.
static bool pack(struct call *call, const struct buffer *from, int block, char *into) {
	MPI_Aint lower_bound, extent;
	PMPI_Type_get_extent(from->type, &lower_bound, &extent);
	struct buffer b = anchored((struct buffer){(void *)((MPI_Aint)from->address + block * from->count * extent), from->count, from->type});
	int position = 0, result = PMPI_Pack(b.address, b.count, b.type, into, call->block_bytes, &position, call->comm);
	if (b.type != from->type) PMPI_Type_free(&b.type);
	if (result == MPI_SUCCESS && position == call->block_bytes) return true;
	give_up(call, "MPI_Pack has refused the datatype; check that it is committed");
	return false;
}

static int unpack(struct call *call, const char *packed, int blocks) {
	if (call->has_failed) return MPI_SUCCESS;
	struct buffer b = anchored((struct buffer){call->recv.address, call->recv.count * blocks, call->recv.type});
	int position = 0, result = PMPI_Unpack(packed, call->block_bytes * blocks, &position, b.address, b.count, b.type, call->comm);
	if (b.type != call->recv.type) PMPI_Type_free(&b.type);
	return result;
}

static int bcast(struct call *call) {
	if (is_dense(call->recv.type)) {
		run(call, call->recv.address, call->recv.address);
		return MPI_SUCCESS;
	}
	bool is_root = call->communicator->rank == call->root;
	char *packed = allocate_packed(call, 1);
	if (packed != NULL && (!is_root || pack(call, &call->recv, 0, packed))) run(call, packed, packed);
	int result = is_root ? MPI_SUCCESS : unpack(call, packed, 1);
	free(packed);
	return result;
}

static int allgather(struct call *call) {
	int rank = call->communicator->rank, size = call->communicator->size;
	bool in_place = call->send.address == MPI_IN_PLACE, packs_all = !is_dense(call->recv.type);
	char *all = packs_all ? allocate_packed(call, size) : call->recv.address;
	if (all == NULL) return MPI_SUCCESS;
	char *own = all + rank * call->block_bytes;
	if (in_place) {
		if (!packs_all || pack(call, &call->recv, rank, own)) run(call, all, own);
	} else if (is_dense(call->send.type)) {
		// The standard forbids a send buffer inside the receive buffer. But Open MPI accepts that, so some programs do it.
		char *send = call->send.address;
		bool overlaps = send != own && send < all + size * call->block_bytes && all < send + call->block_bytes;
		run(call, all, overlaps ? memmove(own, send, call->block_bytes) : send);
	} else if (pack(call, &call->send, 0, own)) {
		run(call, all, own);
	}
	if (!packs_all) return MPI_SUCCESS;
	int result = unpack(call, all, size);
	free(all);
	return result;
}

static void reduce(struct call *call) {
	char *dst = call->recv.address, *src = call->send.address == MPI_IN_PLACE ? dst : call->send.address;
	int rank = call->communicator->rank;
	if (call->kind == HIER_REDUCE_SCATTER && src == dst) {
		// In place, the core leaves a rank's block at its offset. MPI puts it at the start of the buffer.
		char *own = src + rank * call->block_bytes;
		run(call, own, src);
		if (!call->has_failed && own != dst) memcpy(dst, own, call->block_bytes);
	} else {
		run(call, call->kind == HIER_REDUCE && rank != call->root ? NULL : dst, src);
	}
}

__attribute__((noinline)) int serve(struct call *call) {
	int result = MPI_SUCCESS;
	if (call->communicator->group->layer.log.begun % PROGRESS_EVERY == 0) progress();
	if (call->has_failed) return raise_failure(call);
	switch (call->kind) {
	case HIER_BARRIER: run(call, NULL, NULL); break;
	case HIER_BCAST: result = bcast(call); break;
	case HIER_ALLGATHER: result = allgather(call); break;
	default: reduce(call);
	}
	return !call->has_failed ? result : raise_failure(call);
}
