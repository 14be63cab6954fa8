// Maps MPI's datatypes and operations to the core's.
#include "layer.h"

#define OP(op) (1u << (op))

enum {
	ARITHMETIC = OP(HIER_SUM) | OP(HIER_PROD),
	ORDERED = ARITHMETIC | OP(HIER_MIN) | OP(HIER_MAX),
	BITWISE = OP(HIER_AND) | OP(HIER_OR) | OP(HIER_XOR),
	// The core has no logical operations. On a bool or a LOGICAL, which has only two values, the bitwise ones do the same.
	LOGICAL_SHIFT = 16,
	LOGICAL = BITWISE << LOGICAL_SHIFT,
};

// A family is the types that differ only in width.
struct family {
	unsigned ops; // the operations that the MPI standard allows
	int least_bytes, widths;
	enum hier_type types[4]; // each twice as wide as the last
};

static const struct family
	signeds = {ORDERED | BITWISE | LOGICAL, 1, 4, {HIER_INT8, HIER_INT16, HIER_INT32, HIER_INT64}},
	integers = {ORDERED | BITWISE, 1, 4, {HIER_INT8, HIER_INT16, HIER_INT32, HIER_INT64}}, // Fortran's, and MPI's own
	unsigneds = {ORDERED | BITWISE | LOGICAL, 1, 4, {HIER_UINT8, HIER_UINT16, HIER_UINT32, HIER_UINT64}},
	reals = {ORDERED, 4, 2, {HIER_FLOAT32, HIER_FLOAT64}}, complexes = {ARITHMETIC, 8, 2, {HIER_COMPLEX64, HIER_COMPLEX128}},
	bytes = {BITWISE, 1, 1, {HIER_UINT8}}, bools = {LOGICAL, 1, 4, {HIER_UINT8, HIER_UINT16, HIER_UINT32, HIER_UINT64}}, characters = {0, 1, 1, {HIER_UINT8}};

static struct predefined {
	MPI_Datatype type;
	int bytes;
	unsigned ops;
	uint8_t dtype;
} predefined[80];
static int predefined_count;

static void learn(MPI_Datatype type, const struct family *family) {
	struct predefined p = {.type = type};
	if (type == MPI_DATATYPE_NULL || PMPI_Type_size(type, &p.bytes) != MPI_SUCCESS) return; // an MPI without Fortran
	for (int i = 0; i < family->widths; i++) {
		if (p.bytes == family->least_bytes << i) p.dtype = family->types[i], p.ops = family->ops;
	}
	predefined[predefined_count++] = p;
}

void learn_datatypes(void) {
	const struct {
		MPI_Datatype type;
		const struct family *family;
	} types[] = { // the usual ones first
		{MPI_DOUBLE, &reals}, {MPI_FLOAT, &reals}, {MPI_INT, &signeds}, {MPI_BYTE, &bytes}, {MPI_CHAR, &characters},
		{MPI_LONG, &signeds}, {MPI_LONG_LONG, &signeds}, {MPI_INT64_T, &signeds}, {MPI_INT32_T, &signeds}, {MPI_INT16_T, &signeds},
		{MPI_INT8_T, &signeds}, {MPI_SHORT, &signeds}, {MPI_SIGNED_CHAR, &signeds}, {MPI_AINT, &integers}, {MPI_OFFSET, &integers},
		{MPI_COUNT, &integers}, {MPI_UNSIGNED, &unsigneds}, {MPI_UNSIGNED_LONG, &unsigneds}, {MPI_UNSIGNED_LONG_LONG, &unsigneds},
		{MPI_UNSIGNED_SHORT, &unsigneds}, {MPI_UNSIGNED_CHAR, &unsigneds}, {MPI_UINT64_T, &unsigneds}, {MPI_UINT32_T, &unsigneds},
		{MPI_UINT16_T, &unsigneds}, {MPI_UINT8_T, &unsigneds}, {MPI_C_BOOL, &bools}, {MPI_CXX_BOOL, &bools},
		{MPI_C_FLOAT_COMPLEX, &complexes}, {MPI_C_DOUBLE_COMPLEX, &complexes},
		{MPI_CXX_FLOAT_COMPLEX, &complexes}, {MPI_CXX_DOUBLE_COMPLEX, &complexes},
		{MPI_INTEGER, &integers}, {MPI_REAL, &reals}, {MPI_DOUBLE_PRECISION, &reals}, {MPI_COMPLEX, &complexes}, {MPI_DOUBLE_COMPLEX, &complexes},
		{MPI_LOGICAL, &bools}, {MPI_CHARACTER, &characters},
#if defined MPI_REAL8 && defined MPI_INTEGER8 && defined MPI_COMPLEX16 // an Open MPI without Fortran lacks them
		{MPI_REAL8, &reals}, {MPI_REAL4, &reals}, {MPI_COMPLEX16, &complexes}, {MPI_COMPLEX8, &complexes},
		{MPI_INTEGER8, &integers}, {MPI_INTEGER4, &integers}, {MPI_INTEGER2, &integers}, {MPI_INTEGER1, &integers},
#endif
#ifdef MPI_LOGICAL8
		{MPI_LOGICAL1, &bools}, {MPI_LOGICAL2, &bools}, {MPI_LOGICAL4, &bools}, {MPI_LOGICAL8, &bools},
#endif
	};
	_Static_assert(sizeof types / sizeof *types <= sizeof predefined / sizeof *predefined, "predefined is too short");
	for (size_t i = 0; i < sizeof types / sizeof *types; i++) learn(types[i].type, types[i].family);
}

static const struct predefined *find(MPI_Datatype type) {
	for (int i = 0; i < predefined_count; i++) {
		if (predefined[i].type == type) return &predefined[i];
	}
	return NULL;
}

// is_predefined knows only the types that learn_datatypes lists.
bool is_predefined(MPI_Datatype type) { return find(type) != NULL; }

// size_of is the length of a type's signature. It is negative for a bad type.
int64_t size_of(MPI_Datatype type) {
	const struct predefined *p = find(type);
	MPI_Count size = p ? p->bytes : -1;
	if (p == NULL && type != MPI_DATATYPE_NULL) PMPI_Type_size_x(type, &size);
	return size;
}

static unsigned op_bit(MPI_Op op) {
	return op == MPI_SUM ? OP(HIER_SUM) : op == MPI_MAX ? OP(HIER_MAX) : op == MPI_MIN ? OP(HIER_MIN) : op == MPI_PROD ? OP(HIER_PROD)
		: op == MPI_BAND ? OP(HIER_AND) : op == MPI_BOR ? OP(HIER_OR) : op == MPI_BXOR ? OP(HIER_XOR)
		: (op == MPI_LAND ? OP(HIER_AND) : op == MPI_LOR ? OP(HIER_OR) : op == MPI_LXOR ? OP(HIER_XOR) : 0) << LOGICAL_SHIFT;
}

// describe_pairs is describe_reduction for MINLOC and MAXLOC. The core takes the pairs with their padding.
static bool describe_pairs(struct call *call, MPI_Datatype type) {
	const struct {
		MPI_Datatype type;
		enum hier_pair pair;
		int size, extent;
	} pairs[] = {
		{MPI_DOUBLE_INT, HIER_DOUBLE_INT, 12, 16}, {MPI_FLOAT_INT, HIER_FLOAT_INT, 8, 8}, {MPI_LONG_INT, HIER_LONG_INT, 12, 16},
		{MPI_SHORT_INT, HIER_SHORT_INT, 6, 8}, {MPI_2INT, HIER_TWO_INTS, 8, 8},
		{MPI_2INTEGER, HIER_TWO_INTS, 8, 8}, {MPI_2REAL, HIER_TWO_FLOATS, 8, 8}, {MPI_2DOUBLE_PRECISION, HIER_TWO_DOUBLES, 16, 16},
	};
	for (size_t i = 0; i < sizeof pairs / sizeof *pairs; i++) {
		if (pairs[i].type != type || pairs[i].size != call->send.element_bytes) continue;
		call->described.kind = HIER_ALLREDUCE_PAIRS, call->described.dtype = pairs[i].pair, call->described.op = call->op == MPI_MINLOC ? HIER_MIN : HIER_MAX;
		if (pairs[i].size != pairs[i].extent) call->value_bytes = pairs[i].size - sizeof(int);
		call->send.element_bytes = call->recv.element_bytes = pairs[i].extent;
		call->send.bytes = call->send.buffer.count * pairs[i].extent, call->recv.bytes = call->recv.blocks * call->send.bytes;
		return true;
	}
	return false;
}

// describe_reduction reports whether the core has a call's reduction, and if so fills in its type and operation.
bool describe_reduction(struct call *call, MPI_Datatype type) {
	if (call->op == MPI_MINLOC || call->op == MPI_MAXLOC) return (call->kind == HIER_ALLREDUCE || call->kind == HIER_REDUCE) && describe_pairs(call, type);
	const struct predefined *p = find(type);
	unsigned bit = op_bit(call->op);
	if (p == NULL || !(p->ops & bit)) return false;
	call->described.dtype = p->dtype;
	call->described.op = __builtin_ctz(bit) % LOGICAL_SHIFT;
	call->is_logical = bit & LOGICAL && p->ops != LOGICAL;
	return !call->is_logical || (call->kind != HIER_SCAN && call->kind != HIER_EXSCAN); // MPI hands the first rank's integers on unchanged
}

// has_exact_result reports whether hiercoll and MPI are sure to give a call the same bits. They order floats and NaNs
// differently, and Open MPI's vector sums of narrow integers saturate.
bool has_exact_result(const struct hier_signature *described) {
	enum hier_type t = described->dtype;
	if (described->kind == HIER_ALLREDUCE_PAIRS) return described->dtype == HIER_LONG_INT || described->dtype == HIER_SHORT_INT || described->dtype == HIER_TWO_INTS;
	if (!kinds[described->kind].reduces || t == HIER_INT32 || t == HIER_INT64 || t == HIER_UINT32 || t == HIER_UINT64) return true;
	return (t == HIER_INT8 || t == HIER_INT16 || t == HIER_UINT8 || t == HIER_UINT16) && !(OP(described->op) & ARITHMETIC);
}

// combiner_of says how a type was made. One that was made with large counts is MPI_UNDEFINED, since older functions refuse it.
static int combiner_of(MPI_Datatype type) {
	int combiner;
#if MPI_VERSION >= 4
	MPI_Count integers, addresses, large_counts, types;
	PMPI_Type_get_envelope_c(type, &integers, &addresses, &large_counts, &types, &combiner);
	return large_counts > 0 ? MPI_UNDEFINED : combiner;
#else
	int integers, addresses, types;
	PMPI_Type_get_envelope(type, &integers, &addresses, &types, &combiner);
	return combiner;
#endif
}

// is_dense reports whether a type is known to be contiguous, in the order of its type signature. A size equal to the extent
// does not prove that, since the order may differ. The result only decides whether this rank packs, so false is always safe.
__attribute__((noinline)) bool is_dense(MPI_Datatype type) {
	if (is_predefined(type)) return true;
	int combiner = combiner_of(type), count;
	if (combiner == MPI_COMBINER_NAMED) { // MPI_DOUBLE_INT and its like have padding
		MPI_Aint lower_bound, extent;
		int size;
		PMPI_Type_get_extent(type, &lower_bound, &extent);
		PMPI_Type_size(type, &size);
		return lower_bound == 0 && extent == size;
	}
	if (combiner != MPI_COMBINER_DUP && combiner != MPI_COMBINER_CONTIGUOUS) return false;
	MPI_Datatype inner;
	MPI_Aint no_addresses;
	PMPI_Type_get_contents(type, combiner == MPI_COMBINER_CONTIGUOUS, 0, 1, &count, &no_addresses, &inner);
	bool dense = is_dense(inner);
	combiner = combiner_of(inner);
	bool is_permanent = combiner == MPI_COMBINER_NAMED || combiner == MPI_COMBINER_F90_REAL || combiner == MPI_COMBINER_F90_COMPLEX || combiner == MPI_COMBINER_F90_INTEGER;
	if (!is_permanent) PMPI_Type_free(&inner);
	return dense;
}
