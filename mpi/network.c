// Lending MPI's messages to the core, for the step between nodes.
//
// All groups use one copy of the world. To make a communicator inside a collective could hang behind the program's MPI_Comm_idup.
#include <string.h>

#include "layer.h"

MPI_Comm lent_comm;

// A message's tag is made of its lane, and of its group's slot at the receiver.
static int tag_of(int lane, int slot) { return lane * (MAX_GROUPS + 1) + slot; }

static int64_t send_message(struct hier_network *network, int64_t *handle, int to, int tag, const void *data, int bytes) {
	_Static_assert(sizeof(MPI_Request) <= sizeof *handle, "the core keeps the request");
	const struct network *n = (struct network *)network;
	MPI_Request request;
	int has_left = false, result = MPI_SUCCESS;
	memcpy(&request, handle, sizeof request);
	if (*handle == 0) result = PMPI_Isend(data, bytes, MPI_BYTE, n->world_ranks[to], tag_of(tag, n->slots[to]), lent_comm, &request);
	result = result ?: PMPI_Test(&request, &has_left, MPI_STATUS_IGNORE);
	*handle = 0;
	if (!has_left) memcpy(handle, &request, sizeof request);
	return -result;
}

static int64_t probe_message(struct hier_network *network, int from, int tag) {
	const struct network *n = (struct network *)network;
	MPI_Status status;
	int has_come = false, bytes = 0, result = PMPI_Iprobe(n->world_ranks[from], tag_of(tag, n->own_slot), lent_comm, &has_come, &status);
	if (has_come) PMPI_Get_count(&status, MPI_BYTE, &bytes);
	return result != MPI_SUCCESS ? -result : bytes;
}

// receive_message blocks, so that MPI never writes to a buffer after a call has failed. The sender is in the call, and moves its message.
static int64_t receive_message(struct hier_network *network, int from, int tag, void *into, int bytes) {
	const struct network *n = (struct network *)network;
	return -PMPI_Recv(into, bytes, MPI_BYTE, n->world_ranks[from], tag_of(tag, n->own_slot), lent_comm, MPI_STATUS_IGNORE);
}

// open_network is collective.
void open_network(struct group *g, MPI_Comm comm, int slot) {
	g->network = (struct network){{send_message, probe_message, receive_message}, g->world_ranks, slot, allocate(g->size * sizeof(int))};
	REAL(Allgather)(&slot, 1, MPI_INT, g->network.slots, 1, MPI_INT, comm);
}
