// The functions that the layer takes over. large_count.c includes this file for the forms with MPI_Count.
#include "layer.h"

#define LIST(...) __VA_ARGS__

// TAKE_OVER begins the definition of a function, under its MPI_ name and its PMPI_ name.
#define TAKE_OVER(name, parameters) TAKE_OVER_EXPANDED(name, parameters)
#define TAKE_OVER_EXPANDED(name, parameters)                                  \
	EXPORTED int MPI_##name parameters __attribute__((alias("PMPI_" #name))); \
	EXPORTED __attribute__((flatten)) int PMPI_##name parameters

// SERVED defines a collective that the core has. flatten inlines takes_shortcut for its kind, so a short call reaches MPI after few branches.
// An initialiser would zero the whole struct call first, which would double the layer's overhead on such a call.
#define SERVED(name, kind_, parameters, arguments, send_, recv_, op_, root_, ...)                    \
	TAKE_OVER(name, parameters) {                                                                 \
		struct call call;                                                                         \
		call.kind = kind_, call.comm = comm, call.op = op_, call.root = root_;                    \
		call.send.buffer = (struct buffer){LIST send_}, call.recv.buffer = (struct buffer){LIST recv_}; \
		call.group = NULL, call.began = 0;                                                        \
		__VA_ARGS__;                                                                              \
		return end_call(&call, is_served(&call) ? serve(&call) : REAL(name) arguments);           \
	}
#define VARY(side, counts, displacements) call.side.varying = (struct varying){counts, displacements, sizeof(COUNT) > sizeof(int)}

// COUNTED defines one that MPI always has, so that the record is whole.
#define COUNTED(name, parameters, arguments)                                                 \
	TAKE_OVER(NAME(name), parameters) {                                                      \
		if (!is_recording) return REAL(NAME(name)) arguments;                                \
		int64_t began = begin_record();                                                      \
		return record_passed(#name, comm, began, REAL(NAME(name)) arguments);                \
	}
#define NONBLOCKING(name, parameters, arguments) COUNTED(name, (LIST parameters, MPI_Request *request), (LIST arguments, request))

#ifndef NAME
#define NAME(name) name
#define COUNT int
#define DISPLACEMENT int

TAKE_OVER(Comm_free, (MPI_Comm *comm)) { return free_communicator(comm, REAL(Comm_free)); }
TAKE_OVER(Comm_disconnect, (MPI_Comm *comm)) { return free_communicator(comm, REAL(Comm_disconnect)); }
#ifdef MPI_SESSION_NULL
TAKE_OVER(Session_init, (MPI_Info info, MPI_Errhandler handler, MPI_Session *session)) {
	has_sessions = true;
	return REAL(Session_init)(info, handler, session);
}
#endif
SERVED(Barrier, HIER_BARRIER, (MPI_Comm comm), (comm), (0), (0), MPI_OP_NULL, 0)
NONBLOCKING(Ibarrier, (MPI_Comm comm), (comm))
#endif

// COLLECTIVE defines a served call and its non-blocking twin.
#define COLLECTIVE(name, twin, kind, parameters, arguments, ...) \
	SERVED(NAME(name), kind, parameters, arguments, __VA_ARGS__) NONBLOCKING(twin, parameters, arguments)
#define PASSED(name, twin, parameters, arguments) COUNTED(name, parameters, arguments) NONBLOCKING(twin, parameters, arguments)

// The parts of the parameter lists, each with its arguments and its struct buffer.
#define SEND const void *send, COUNT send_count, MPI_Datatype send_type
#define SEND_ARGUMENTS send, send_count, send_type
#define SENT ((void *)send, send_count, send_type)
#define RECV void *recv, COUNT recv_count, MPI_Datatype recv_type
#define RECV_ARGUMENTS recv, recv_count, recv_type
#define RECEIVED (recv, recv_count, recv_type)
#define SEND_V const void *send, const COUNT send_counts[], const DISPLACEMENT send_at[], MPI_Datatype send_type
#define SEND_V_ARGUMENTS send, send_counts, send_at, send_type
#define SENT_V ((void *)send, 0, send_type)
#define RECV_V void *recv, const COUNT recv_counts[], const DISPLACEMENT recv_at[], MPI_Datatype recv_type
#define RECV_V_ARGUMENTS recv, recv_counts, recv_at, recv_type
#define RECEIVED_V (recv, 0, recv_type)
#define TERMS const void *send, void *recv, COUNT count, MPI_Datatype type, MPI_Op op
#define TERMS_ARGUMENTS send, recv, count, type, op
#define REDUCED ((void *)send, count, type), (recv, count, type), op
#define BLOCKS_W(displacement) const void *send, const COUNT send_counts[], const displacement send_at[], const MPI_Datatype send_types[], \
	void *recv, const COUNT recv_counts[], const displacement recv_at[], const MPI_Datatype recv_types[]
#define BLOCKS_W_ARGUMENTS send, send_counts, send_at, send_types, recv, recv_counts, recv_at, recv_types

COLLECTIVE(Allreduce, Iallreduce, HIER_ALLREDUCE, (TERMS, MPI_Comm comm), (TERMS_ARGUMENTS, comm), REDUCED, 0)
COLLECTIVE(Reduce, Ireduce, HIER_REDUCE, (TERMS, int root, MPI_Comm comm), (TERMS_ARGUMENTS, root, comm), REDUCED, root)
COLLECTIVE(Reduce_scatter_block, Ireduce_scatter_block, HIER_REDUCE_SCATTER, (TERMS, MPI_Comm comm), (TERMS_ARGUMENTS, comm), REDUCED, 0)
COLLECTIVE(Scan, Iscan, HIER_SCAN, (TERMS, MPI_Comm comm), (TERMS_ARGUMENTS, comm), REDUCED, 0)
COLLECTIVE(Exscan, Iexscan, HIER_EXSCAN, (TERMS, MPI_Comm comm), (TERMS_ARGUMENTS, comm), REDUCED, 0)
COLLECTIVE(Reduce_scatter, Ireduce_scatter, HIER_REDUCE_SCATTER_V, (const void *send, void *recv, const COUNT counts[], MPI_Datatype type, MPI_Op op, MPI_Comm comm),
	(send, recv, counts, type, op, comm), ((void *)send, 0, type), (recv, 0, type), op, 0, VARY(send, counts, NULL))
COLLECTIVE(Bcast, Ibcast, HIER_BCAST, (RECV, int root, MPI_Comm comm), (RECV_ARGUMENTS, root, comm), RECEIVED, RECEIVED, MPI_OP_NULL, root)
COLLECTIVE(Allgather, Iallgather, HIER_ALLGATHER, (SEND, RECV, MPI_Comm comm), (SEND_ARGUMENTS, RECV_ARGUMENTS, comm), SENT, RECEIVED, MPI_OP_NULL, 0)
COLLECTIVE(Alltoall, Ialltoall, HIER_ALLTOALL, (SEND, RECV, MPI_Comm comm), (SEND_ARGUMENTS, RECV_ARGUMENTS, comm), SENT, RECEIVED, MPI_OP_NULL, 0)
COLLECTIVE(Gather, Igather, HIER_GATHER, (SEND, RECV, int root, MPI_Comm comm), (SEND_ARGUMENTS, RECV_ARGUMENTS, root, comm), SENT, RECEIVED, MPI_OP_NULL, root)
COLLECTIVE(Scatter, Iscatter, HIER_SCATTER, (SEND, RECV, int root, MPI_Comm comm), (SEND_ARGUMENTS, RECV_ARGUMENTS, root, comm), SENT, RECEIVED, MPI_OP_NULL, root)
COLLECTIVE(Allgatherv, Iallgatherv, HIER_ALLGATHER_V, (SEND, RECV_V, MPI_Comm comm), (SEND_ARGUMENTS, RECV_V_ARGUMENTS, comm),
	SENT, RECEIVED_V, MPI_OP_NULL, 0, VARY(recv, recv_counts, recv_at))
COLLECTIVE(Gatherv, Igatherv, HIER_GATHER_V, (SEND, RECV_V, int root, MPI_Comm comm), (SEND_ARGUMENTS, RECV_V_ARGUMENTS, root, comm),
	SENT, RECEIVED_V, MPI_OP_NULL, root, VARY(recv, recv_counts, recv_at))
COLLECTIVE(Scatterv, Iscatterv, HIER_SCATTER_V, (SEND_V, RECV, int root, MPI_Comm comm), (SEND_V_ARGUMENTS, RECV_ARGUMENTS, root, comm),
	SENT_V, RECEIVED, MPI_OP_NULL, root, VARY(send, send_counts, send_at))
COLLECTIVE(Alltoallv, Ialltoallv, HIER_ALLTOALL_V, (SEND_V, RECV_V, MPI_Comm comm), (SEND_V_ARGUMENTS, RECV_V_ARGUMENTS, comm),
	SENT_V, RECEIVED_V, MPI_OP_NULL, 0, VARY(send, send_counts, send_at), VARY(recv, recv_counts, recv_at))

PASSED(Alltoallw, Ialltoallw, (BLOCKS_W(DISPLACEMENT), MPI_Comm comm), (BLOCKS_W_ARGUMENTS, comm))
PASSED(Neighbor_allgather, Ineighbor_allgather, (SEND, RECV, MPI_Comm comm), (SEND_ARGUMENTS, RECV_ARGUMENTS, comm))
PASSED(Neighbor_allgatherv, Ineighbor_allgatherv, (SEND, RECV_V, MPI_Comm comm), (SEND_ARGUMENTS, RECV_V_ARGUMENTS, comm))
PASSED(Neighbor_alltoall, Ineighbor_alltoall, (SEND, RECV, MPI_Comm comm), (SEND_ARGUMENTS, RECV_ARGUMENTS, comm))
PASSED(Neighbor_alltoallv, Ineighbor_alltoallv, (SEND_V, RECV_V, MPI_Comm comm), (SEND_V_ARGUMENTS, RECV_V_ARGUMENTS, comm))
PASSED(Neighbor_alltoallw, Ineighbor_alltoallw, (BLOCKS_W(MPI_Aint), MPI_Comm comm), (BLOCKS_W_ARGUMENTS, comm))
