// Scenarios that hold each result to MPI's own, byte for byte.
#include <dlfcn.h>
#include <limits.h>
#include <math.h>
#include <stdint.h>

#include "program.h"

enum family { INTEGER, REAL, COMPLEX, BYTE, BOOL };

static void fill(enum family family, int width, int count, int least) {
	int parts = family == COMPLEX ? 2 : 1;
	width /= parts;
	for (int i = 0; i < count * parts; i++) {
		int64_t whole = family == BOOL ? (i >> rank) & 1 : (i * 7 + rank * 3) % 5 + least;
		float single = whole + 0.5;
		double wide = whole + 0.5;
		memcpy(input + i * width, family != REAL && family != COMPLEX ? (void *)&whole : width == 4 ? (void *)&single : (void *)&wide, width);
	}
}

static void compare_reductions(MPI_Datatype type, MPI_Op op, int width, int count, bool in_place, const char *label) {
	int block = width * count, root = count % size;
	const void *send = in_place ? MPI_IN_PLACE : input;
	BOTH(Allreduce, block + 8, block + 8, send, out, count, type, op, WORLD);
	BOTH(Reduce, block + 8, block + 8, rank == root ? send : input, rank == root ? out : NULL, count, type, op, root, WORLD);
	BOTH(Reduce_scatter_block, block * size + 8, in_place ? block : block + 8, send, out, count, type, op, WORLD);
	BOTH(Scan, block + 8, block + 8, send, out, count, type, op, WORLD);
	BOTH(Exscan, block + 8, rank == 0 ? 0 : block + 8, send, out, count, type, op, WORLD);
}

static void add(void *in, void *inout, int *count, MPI_Datatype *type) {
	for (int i = 0; i < *count && *type == MPI_INT; i++) ((int *)inout)[i] += ((int *)in)[i] + 1;
}

void reductions(void) {
	const struct {
		MPI_Datatype type;
		enum family family;
	} types[] = {
		{MPI_INT, INTEGER}, {MPI_LONG, INTEGER}, {MPI_LONG_LONG, INTEGER}, {MPI_SHORT, INTEGER}, {MPI_SIGNED_CHAR, INTEGER},
		{MPI_UNSIGNED, INTEGER}, {MPI_UNSIGNED_LONG_LONG, INTEGER}, {MPI_UNSIGNED_SHORT, INTEGER}, {MPI_UNSIGNED_CHAR, INTEGER},
		{MPI_INT8_T, INTEGER}, {MPI_INT16_T, INTEGER}, {MPI_INT32_T, INTEGER}, {MPI_INT64_T, INTEGER}, {MPI_INTEGER, INTEGER},
		{MPI_UINT8_T, INTEGER}, {MPI_UINT16_T, INTEGER}, {MPI_UINT32_T, INTEGER}, {MPI_UINT64_T, INTEGER}, {MPI_AINT, INTEGER},
		{MPI_FLOAT, REAL}, {MPI_DOUBLE, REAL}, {MPI_REAL, REAL}, {MPI_DOUBLE_PRECISION, REAL}, {MPI_BYTE, BYTE}, {MPI_C_BOOL, BOOL},
		{MPI_C_FLOAT_COMPLEX, COMPLEX}, {MPI_C_DOUBLE_COMPLEX, COMPLEX}, {MPI_DOUBLE_COMPLEX, COMPLEX},
	};
	const MPI_Op ops[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_BAND, MPI_BOR, MPI_BXOR, MPI_LAND, MPI_LOR, MPI_LXOR};
	const struct { int first, end; } ops_of[] = {[INTEGER] = {0, 7}, [REAL] = {0, 4}, [COMPLEX] = {0, 2}, [BYTE] = {4, 7}, [BOOL] = {7, 10}};
	const int counts[] = {1, 7, 300, 20001};
	for (size_t t = 0, turn = 0; t < sizeof types / sizeof *types; t++) {
		char name[MPI_MAX_OBJECT_NAME], label[2 * MPI_MAX_OBJECT_NAME];
		int width, length;
		MPI_Type_size(types[t].type, &width);
		MPI_Type_get_name(types[t].type, name, &length);
		for (int op = ops_of[types[t].family].first; op < ops_of[types[t].family].end; op++, turn++) {
			// A -1 tells signed from unsigned, and overflows. But Open MPI's vector sums of narrow integers saturate.
			int count = counts[turn % 4];
			fill(types[t].family, width, count * size, width <= 2 && op == 0 ? 0 : -1);
			snprintf(label, sizeof label, "%d %s, op %d", count, name, op);
			compare_reductions(types[t].type, ops[op], width, count, turn / 4 % 2, label);
			servable += 5;
		}
	}

	// Each threshold, from just below. A rank that logs its counts takes no shortcut, and the others must choose as it does.
	const char *label = "a count at a threshold";
	fill(INTEGER, sizeof(int), (1 << 17) * size, -1);
	for (int threshold = 128; threshold <= 1 << 17; threshold *= 2) {
		for (int count = threshold - 2; count <= threshold; count++, servable += 4) {
			int bytes = count * sizeof(int), block = count / size + count % 2;
			BOTH(Allreduce, bytes, bytes, input, out, count, MPI_INT, MPI_SUM, WORLD);
			BOTH(Reduce, bytes, bytes, input, out, count, MPI_INT, MPI_SUM, 0, WORLD);
			BOTH(Reduce_scatter_block, bytes, bytes, input, out, block, MPI_INT, MPI_SUM, WORLD);
			BOTH(Bcast, bytes, bytes, out, count, MPI_INT, 0, WORLD);
		}
	}

	fill(INTEGER, sizeof(int), 2000 * size, -1);
	for (int op = 7; op < 10; op++, servable += 3) compare_reductions(MPI_INT, ops[op], sizeof(int), 1000, op % 2, "a logical op on ints, whose scans are MPI's");

	// These are MPI's to serve.
	MPI_Op user;
	MPI_Op_create(add, true, &user);
	fill(INTEGER, sizeof(int), 2000 * size, -1);
	compare_reductions(MPI_INT, user, sizeof(int), 1000, false, "a user's op");
	compare_reductions(MPI_INT, MPI_SUM, sizeof(int), 0, false, "nothing");
}

// LOCATE compares MINLOC and MAXLOC on a C struct. Few values make many ties, the indices fall as the ranks rise, and each rank has its own padding.
#define LOCATE(type, Value, Index)                                                                              \
	for (int turn = 0; turn < 8; turn++, servable += 2) {                                                       \
		struct { Value value; Index index; } *pairs = memset(input, rank + 1, ROOM);                            \
		int count = turn % 2 ? 1 : 5000, room = count * sizeof *pairs + 8, root = turn % size;                  \
		for (int i = 0; i < count; i++) pairs[i].value = (i >> rank) % 3 - 1, pairs[i].index = 100 - rank;      \
		const char *label = #type;                                                                              \
		const void *send = turn / 2 % 2 ? MPI_IN_PLACE : input;                                                 \
		MPI_Op op = turn / 4 ? MPI_MINLOC : MPI_MAXLOC;                                                         \
		BOTH(Allreduce, room, room, send, out, count, type, op, WORLD);                                         \
		BOTH(Reduce, room, room, rank == root ? send : input, rank == root ? out : NULL, count, type, op, root, WORLD); \
	}

void locations(void) {
	LOCATE(MPI_DOUBLE_INT, double, int)
	LOCATE(MPI_FLOAT_INT, float, int)
	LOCATE(MPI_LONG_INT, long, int)
	LOCATE(MPI_SHORT_INT, short, int)
	LOCATE(MPI_2INT, int, int)
	LOCATE(MPI_2INTEGER, int, int)
	LOCATE(MPI_2REAL, float, float)
	LOCATE(MPI_2DOUBLE_PRECISION, double, double)
}

// repeats makes calls whose bits depend on who serves them. Each must get the bits of its first time, on the world and on younger communicators.
void repeats(void) {
	double in[1024], first[1024], out[1024];
	srand48(rank);
	for (int i = 0; i < 1024; i++) in[i] = i == 3 && rank == 1 ? NAN : 1 / (drand48() + 0.1);
	for (int turn = 0; turn < 12; turn++) {
		MPI_Comm comm = WORLD;
		if (turn % 3 == 1) MPI_Comm_dup(WORLD, &comm);
		if (turn % 3 == 2) MPI_Comm_split(WORLD, 0, (rank + turn / 3 + 1) % size, &comm);
		int count = turn % 2 ? 1024 : 4;
		for (int call = 0; call < 150; call++) {
			MPI_Allreduce(in, call == 0 ? first : out, count, MPI_DOUBLE, turn < 6 ? MPI_SUM : MPI_MAX, comm);
			CHECK(call == 0 || memcmp(first, out, count * sizeof *out) == 0, "call %d of turn %d differs from the first", call, turn);
			if (call > 0) sum_on(comm, 1000);
		}
	}
}

// aliased sends from where it receives. MPI may refuse that, and the layer must always answer as it does.
void aliased(void) {
	MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
	for (int call = 0; call < 200; call++) {
		int count = call % 2 ? 1 : 1000;
		bool mpi_accepts = PLAIN(Allreduce)(got, got, count, MPI_INT, MPI_MAX, WORLD) == MPI_SUCCESS;
		CHECK((MPI_Allreduce(got, got, count, MPI_INT, MPI_MAX, WORLD) == MPI_SUCCESS) == mpi_accepts, "call %d", call);
	}
}

// A shape is one way to lay out so many ints.
struct shape {
	MPI_Datatype type;
	int count;
	bool is_absolute; // it goes with MPI_BOTTOM
};

enum { SHAPES = 6 };

static struct shape make_shape(int which, int ints, void *buffer) {
	struct shape s = {.count = 1, .is_absolute = which == 5};
	MPI_Aint address;
	switch (which) {
	case 0: return (struct shape){.type = MPI_INT, .count = ints};
	case 1: MPI_Type_contiguous(2, MPI_INT, &s.type), s.count = ints / 2; break;
	case 2: MPI_Type_vector(ints / 2, 2, 3, MPI_INT, &s.type); break;
	case 3: MPI_Type_create_indexed_block(2, 1, (int[]){1, 0}, MPI_INT, &s.type), s.count = ints / 2; break; // no gaps, but swapped
	case 4: MPI_Type_create_resized(MPI_INT, 0, 8, &s.type), s.count = ints; break;
	default:
		MPI_Get_address(buffer, &address);
		MPI_Type_create_hindexed_block(1, ints, &address, MPI_INT, &s.type);
	}
	MPI_Type_commit(&s.type);
	return s;
}

static void *start_of(struct shape s, void *buffer) { return s.is_absolute ? MPI_BOTTOM : buffer; }

// move makes one of three calls, in which each rank has shapes of its own.
static void move(int call, bool through_layer, int turn, int ints, char *out) {
	struct shape send = make_shape((turn / SHAPES + 2 * rank) % SHAPES, ints, input), recv = make_shape((turn + rank) % SHAPES, ints, out);
	if (call == 0) {
		(through_layer ? MPI_Bcast : PLAIN(Bcast))(start_of(recv, out), recv.count, recv.type, turn % size, WORLD);
	} else {
		(through_layer ? MPI_Allgather : PLAIN(Allgather))(call == 1 ? start_of(send, input) : MPI_IN_PLACE, send.count, send.type, start_of(recv, out), recv.count, recv.type, WORLD);
	}
	if (send.type != MPI_INT) MPI_Type_free(&send.type);
	if (recv.type != MPI_INT) MPI_Type_free(&recv.type);
}

void datatypes(void) {
	for (int i = 0; i < ROOM / 4; i++) ((int *)input)[i] = i * 16 + rank;
	for (int turn = 0; turn < SHAPES * SHAPES; turn++) {
		int ints = (int[]){2, 100, 3000, 70000, 10}[turn % 5], room = 8 * ints * size + 8;
		for (int call = 0; call < 3; call++, servable++) {
			move(call, true, turn, ints, memcpy(got, input, room));
			move(call, false, turn, ints, memcpy(want, input, room));
			CHECK(memcmp(got, want, room) == 0, "call %d of turn %d", call, turn);
		}
	}
	const char *label = "a type with padding";
	BOTH(Bcast, 16000, 16000, out, 1000, MPI_DOUBLE_INT, 0, WORLD);
	servable++;
#ifdef OPEN_MPI
	label = "one buffer for both, which Open MPI lets pass";
	BOTH(Allgather, 4000 * size, 4000 * size, out, 1000, MPI_INT, out, 1000, MPI_INT, WORLD);
	servable++;
#endif
#if MPI_VERSION >= 4
	MPI_Datatype large;
	MPI_Type_contiguous_c(1000, MPI_INT, &large);
	MPI_Type_commit(&large);
	int values[1000] = {[999] = rank + 1};
	rank == 0 ? MPI_Bcast_c(values, 1, large, 0, WORLD) : MPI_Bcast(values, 1000, MPI_INT, 0, WORLD);
	rank == 0 ? MPI_Allreduce(MPI_IN_PLACE, values, 1000, MPI_INT, MPI_SUM, WORLD) : MPI_Allreduce_c(MPI_IN_PLACE, values, 1000, MPI_INT, MPI_SUM, WORLD);
	CHECK(values[999] == size, "%d", values[999]);
	MPI_Type_free(&large);
	servable += 2;
#endif
}

// bad_arguments get MPI's own errors, and break nothing.
void bad_arguments(void) {
	MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
	const int codes[] = {
		MPI_Bcast(got, -1, MPI_INT, 0, WORLD), MPI_Bcast(got, 1, MPI_INT, size, WORLD), MPI_Bcast(got, 1, MPI_DATATYPE_NULL, 0, WORLD),
		MPI_Allreduce(input, got, 1, MPI_INT, MPI_OP_NULL, WORLD), MPI_Allreduce(input, got, 1, MPI_DOUBLE, MPI_BAND, WORLD),
	};
	const int classes[] = {MPI_ERR_COUNT, MPI_ERR_ROOT, MPI_ERR_TYPE, MPI_ERR_OP, MPI_ERR_OP};
	for (int i = 0, class; i < 5; i++) {
		MPI_Error_class(codes[i], &class);
		CHECK(class == classes[i], "call %d gave class %d", i, class);
	}
	sum_on(WORLD, 1000);
}

// devices runs beside cuda.c. After the checked calls, it has two on the host and two with one buffer of one rank on the "GPU".
void devices(void) {
	int *on_device = dlsym(RTLD_DEFAULT, "device_memory"), *on_host = (int *)got;
	enum { COUNT = 10000 };
	for (int i = 0; i < 64; i++) MPI_Barrier(WORLD);
	for (int call = 0; call < 4; call++) {
		int *send = call == 2 && rank == 1 ? on_device : (int *)input, *recv = call == 3 && rank == 0 ? on_device : on_host;
		for (int i = 0; i < COUNT; i++) send[i] = call;
		MPI_Allreduce(send, recv, COUNT, MPI_INT, MPI_SUM, WORLD);
		CHECK(recv[COUNT - 1] == call * size, "call %d gave %d", call, recv[COUNT - 1]);
	}
}
