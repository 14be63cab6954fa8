// A served call: its buffers become the contiguous bytes that the core works on.
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "layer.h"

// A rank that always arrives last never waits, so it would never progress its MPI messages. So every PROGRESS_EVERY-th call does.
enum { PROGRESS_EVERY = 16 };

// give_up aborts the communicator after a local error. Otherwise the other ranks would wait for this rank for ever.
static void give_up(struct call *call, char *cause) {
	SHIELDED(core.hierAbort(call->group->number, cause));
	run_in_core(call->group->number, &(struct hier_call){.kind = HIER_BARRIER}); // fails with the error that all ranks agree on
	call->has_failed = true;
}

static void *allocate_copy(struct call *call, int64_t bytes) {
	void *copy = malloc(bytes + 1);
	if (copy == NULL) give_up(call, "there is no memory for a contiguous copy of a buffer; use contiguous buffers, or smaller calls");
	return copy;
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

enum direction { PACK, UNPACK };

// convert moves a block of a derived type to or from contiguous bytes. On a homogeneous cluster, MPI_Pack gives exactly the bytes of the
// type signature. Its sizes are ints, so a long block goes in pieces.
static bool convert(struct buffer block, int64_t element_bytes, char *packed, enum direction direction, MPI_Comm comm) {
	MPI_Aint lower_bound, extent;
	PMPI_Type_get_extent(block.type, &lower_bound, &extent);
	for (MPI_Count done = 0, most = INT_MAX / element_bytes; done < block.count; done += most) {
		if (most == 0) return false;
		MPI_Count count = block.count - done < most ? block.count - done : most;
		struct buffer b = anchored((struct buffer){(void *)((MPI_Aint)block.address + done * extent), count, block.type});
		char *piece = packed + done * element_bytes;
		int position = 0, bytes = count * element_bytes;
		int result = direction == PACK ? PMPI_Pack(b.address, b.count, b.type, piece, bytes, &position, comm) : PMPI_Unpack(piece, bytes, &position, b.address, b.count, b.type, comm);
		if (b.type != block.type) PMPI_Type_free(&b.type);
		if (result != MPI_SUCCESS || position != bytes) return false;
	}
	return true;
}

// A reduction's type is predefined.
static bool has_dense_type(const struct call *call, const struct side *side) { return kinds[call->kind].reduces ? call->value_bytes == 0 : is_dense(side->buffer.type); }

// copy_pairs leaves the padding alone, where the program may keep something else. The index lies halfway.
static void copy_pairs(char *to, const char *from, int64_t bytes, int extent, int value_bytes) {
	for (int64_t at = 0; at < bytes; at += extent) {
		memcpy(to + at, from + at, value_bytes);
		memcpy(to + at + extent / 2, from + at + extent / 2, sizeof(int));
	}
}

// copy_blocks moves all of a side to or from contiguous bytes.
static void copy_blocks(struct call *call, const struct side *side, char *packed, enum direction direction) {
	bool is_plain = has_dense_type(call, side);
	MPI_Count before = 0;
	for (int i = 0; i < side->blocks && !call->has_failed; before += count_of(side, i++)) {
		struct buffer block = block_of(side, i, before);
		char *bytes = packed + before * side->element_bytes;
		if (block.count * side->element_bytes == 0) continue;
		char *to = direction == PACK ? bytes : block.address, *from = direction == PACK ? block.address : bytes;
		if (is_plain) {
			memcpy(to, from, block.count * side->element_bytes);
		} else if (call->value_bytes > 0) {
			copy_pairs(to, from, side->bytes, side->element_bytes, call->value_bytes);
		} else if (!convert(block, side->element_bytes, bytes, direction, call->comm)) {
			give_up(call, "MPI cannot pack the datatype; check that it is committed, and that one element has under 2 GiB");
		}
	}
}

// contiguous returns where a side's bytes lie, if they follow each other in the order of the ranks. Otherwise it returns NULL.
static char *contiguous(const struct call *call, const struct side *side) {
	if (side->bytes == 0 || !has_dense_type(call, side)) return NULL;
	if (!side->varies) return side->buffer.address;
	char *start = NULL;
	MPI_Count before = 0;
	for (int i = 0; i < side->blocks; before += count_of(side, i++)) {
		if (count_of(side, i) == 0) continue;
		char *address = block_of(side, i, before).address;
		if (start != NULL && address != start + before * side->element_bytes) return NULL;
		start = start ?: address;
	}
	return start;
}

// may_overlap reports whether the core can work on two buffers where they lie.
static bool may_overlap(const struct call *call, const char *dst, const char *src) {
	const struct side *send = &call->send, *recv = &call->recv;
	if (dst + recv->bytes <= src || src + send->bytes <= dst) return true;
	return !send->varies && !recv->varies && send->blocks <= recv->blocks && src == dst + (send->blocks < recv->blocks ? call->rank * send->bytes : 0);
}

// The core has no logical operations. On integers that are 0 or 1, the bitwise ones do the same.
static void make_boolean(char *values, int64_t bytes, int width) {
	for (char *value = values; value < values + bytes; value += width) {
		uint64_t number = 0;
		memcpy(&number, value, width);
		number = number != 0; // both amd64 and arm64 put the low byte first
		memcpy(value, &number, width);
	}
}

// list_counts returns the counts of a hier_call, or NULL if they do not vary on this rank.
static int64_t *list_counts(struct call *call) {
	if (!call->send.varies && !call->recv.varies) return NULL;
	int64_t *counts = allocate(2 * call->size * sizeof *counts);
	const struct side *sides[] = {&call->recv, &call->send};
	for (int s = 0; s < 2; s++) {
		for (int i = 0; sides[s]->varies && i < call->size; i++) counts[s * call->size + i] = count_of(sides[s], i) * (kinds[call->kind].reduces ? 1 : sides[s]->element_bytes);
	}
	return counts;
}

// run makes the call in the core. A side that the core cannot use where it lies goes through a copy.
static void run(struct call *call) {
	const struct side *send = &call->send, *recv = &call->recv;
	const struct hier_signature *described = &call->described;
	// Here the core gives a result to a rank that MPI gives none.
	bool has_spare_result = recv->blocks == 0 && (call->kind == HIER_EXSCAN || described->kind == HIER_ALLREDUCE_PAIRS);
	int64_t dst_bytes = has_spare_result ? send->bytes : recv->bytes;
	char *src = call->is_logical ? NULL : contiguous(call, send), *dst = call->drops_result ? NULL : contiguous(call, recv);
	if (src != NULL && dst != NULL && !may_overlap(call, dst, src)) *(recv->bytes < send->bytes ? &dst : &src) = NULL;

	char *src_copy = NULL, *dst_copy = NULL;
	if (src == NULL && send->bytes > 0 && (src = src_copy = allocate_copy(call, send->bytes)) != NULL) {
		copy_blocks(call, send, src, PACK);
		if (call->is_logical) make_boolean(src, send->bytes, send->element_bytes);
	}
	if (dst == NULL && dst_bytes > 0 && !call->has_failed) dst = dst_copy = allocate_copy(call, dst_bytes);
	if (call->kind == HIER_BCAST && send->blocks > 0) dst = src, dst_bytes = send->bytes;
	struct hier_call made = {described->kind, described->dtype, described->op, described->root, dst, dst_bytes, src, send->bytes, list_counts(call)};
	call->has_failed = call->has_failed || !run_in_core(call->group->number, &made);
	if (dst_copy != NULL && !call->drops_result) copy_blocks(call, recv, dst_copy, UNPACK);
	free(made.counts);
	free(src_copy);
	free(dst_copy);
}

// check_signature makes a call in the core only so that the ranks compare it. It leaves the program's buffers alone.
void check_signature(struct call *call) {
	call->drops_result = true;
	run(call);
}

// check_order fails if the ranks are in calls on different communicators of one group, which would mix up their data.
// MPI forbids that, but lets it pass where a rank can leave a call early. In any other call it would hang, so no program does it.
static void check_order(struct call *call) {
	struct group *g = call->group;
	if (call->identity == g->checked_identity || !(has_root(call->kind) || call->kind == HIER_SCAN || call->kind == HIER_EXSCAN)) return;
	int64_t most[] = {call->identity, -call->identity};
	call->has_failed = !run_in_core(g->number, &(struct hier_call){HIER_ALLREDUCE, HIER_INT64, HIER_MAX, 0, most, sizeof most, most, sizeof most, NULL});
	if (!call->has_failed && most[0] != -most[1]) give_up(call, "the ranks are in collectives on different communicators; all must make them in the same order");
	g->checked_identity = call->identity;
}

__attribute__((noinline)) int serve(struct call *call) {
	if (call->group->layer.log.begun % PROGRESS_EVERY == 0) progress();
	if (!call->has_failed) check_order(call);
	if (!call->has_failed) run(call);
	return !call->has_failed ? MPI_SUCCESS : raise_failure(call);
}
