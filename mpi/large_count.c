// MPI 4 has a large-count (_c) form of each collective. One rank may use it while another does not, so the layer takes over both.
#include "layer.h"

#if MPI_VERSION >= 4
#define NAME(name) name##_c
#define COUNT MPI_Count
#define DISPLACEMENT MPI_Aint
#include "entry.c"
#endif
