// The functions that the layer takes over. large_count.c includes this file for the forms with MPI_Count.
#include "layer.h"

// flatten inlines takes_shortcut for the call's kind, so a short call reaches MPI after few branches. The long functions are noinline.
#define COLLECTIVE EXPORTED __attribute__((flatten))

// An initialiser would zero the whole structure first, which would double the layer's overhead on a call that is passed to MPI.
static inline void set_arguments(struct call *call, enum hier_kind kind, MPI_Comm comm, struct buffer send, struct buffer recv, MPI_Op op, int root) {
	call->kind = kind, call->comm = comm, call->send = send, call->recv = recv, call->op = op, call->root = root;
	call->communicator = NULL, call->block_bytes = 0, call->has_failed = false;
}

#ifndef NAME
#define NAME(name) name
#define COUNT int

EXPORTED int MPI_Comm_free(MPI_Comm *comm) { return free_communicator(comm, PMPI_Comm_free); }

EXPORTED int MPI_Comm_disconnect(MPI_Comm *comm) { return free_communicator(comm, PMPI_Comm_disconnect); }

COLLECTIVE int MPI_Barrier(MPI_Comm comm) {
	struct call call;
	set_arguments(&call, HIER_BARRIER, comm, (struct buffer){0}, (struct buffer){0}, MPI_OP_NULL, 0);
	return end_call(&call, is_served(&call) ? serve(&call) : PMPI_Barrier(comm));
}
#endif

COLLECTIVE int NAME(MPI_Allreduce)(const void *send, void *recv, COUNT count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
	struct call call;
	set_arguments(&call, HIER_ALLREDUCE, comm, (struct buffer){(void *)send, count, type}, (struct buffer){recv, count, type}, op, 0);
	return end_call(&call, is_served(&call) ? serve(&call) : NAME(PMPI_Allreduce)(send, recv, count, type, op, comm));
}

COLLECTIVE int NAME(MPI_Reduce)(const void *send, void *recv, COUNT count, MPI_Datatype type, MPI_Op op, int root, MPI_Comm comm) {
	struct call call;
	set_arguments(&call, HIER_REDUCE, comm, (struct buffer){(void *)send, count, type}, (struct buffer){recv, count, type}, op, root);
	return end_call(&call, is_served(&call) ? serve(&call) : NAME(PMPI_Reduce)(send, recv, count, type, op, root, comm));
}

COLLECTIVE int NAME(MPI_Reduce_scatter_block)(const void *send, void *recv, COUNT count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
	struct call call;
	set_arguments(&call, HIER_REDUCE_SCATTER, comm, (struct buffer){(void *)send, count, type}, (struct buffer){recv, count, type}, op, 0);
	return end_call(&call, is_served(&call) ? serve(&call) : NAME(PMPI_Reduce_scatter_block)(send, recv, count, type, op, comm));
}

COLLECTIVE int NAME(MPI_Allgather)(const void *send, COUNT send_count, MPI_Datatype send_type, void *recv, COUNT recv_count, MPI_Datatype recv_type, MPI_Comm comm) {
	struct call call;
	set_arguments(&call, HIER_ALLGATHER, comm, (struct buffer){(void *)send, send_count, send_type}, (struct buffer){recv, recv_count, recv_type}, MPI_OP_NULL, 0);
	return end_call(&call, is_served(&call) ? serve(&call) : NAME(PMPI_Allgather)(send, send_count, send_type, recv, recv_count, recv_type, comm));
}

COLLECTIVE int NAME(MPI_Bcast)(void *buffer, COUNT count, MPI_Datatype type, int root, MPI_Comm comm) {
	struct call call;
	set_arguments(&call, HIER_BCAST, comm, (struct buffer){0}, (struct buffer){buffer, count, type}, MPI_OP_NULL, root);
	return end_call(&call, is_served(&call) ? serve(&call) : NAME(PMPI_Bcast)(buffer, count, type, root, comm));
}
