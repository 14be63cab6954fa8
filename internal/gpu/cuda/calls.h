// Each call of the driver as a C function, since cgo cannot call through a pointer.
#pragma once
#include "driver.h"

#define FIELD(symbol, parameters, arguments) CUresult(*symbol) parameters;
typedef struct { DRIVER_CALLS(FIELD) } hiercoll_cuda_table;
extern hiercoll_cuda_table hiercoll_cuda;

#define FORWARD(symbol, parameters, arguments) \
  static inline CUresult symbol parameters { return hiercoll_cuda.symbol arguments; }
DRIVER_CALLS(FORWARD)
