# make -C mpi MPICC=mpicc OUT=libhiercoll-mpi.so
# builds the layer over one MPI, and beside it the Go core that it loads. `make install` copies both to PREFIX/lib. docs/preload.md is the manual.
MPICC ?= mpicc
OUT ?= libhiercoll-mpi.so
PREFIX ?= /usr/local
GO ?= go
CFLAGS ?= -O2 -flto=auto -fno-plt -g -Wall -Wextra

# Conda's wrappers name a compiler that does not come with them.
ifneq ($(shell $(MPICC) --version >/dev/null 2>&1 && echo works),works)
export OMPI_CC := $(CC)
export MPICH_CC := $(CC)
endif

# A rank's child processes preload the layer too, and must find MPI's library without the program's search path.
comma := ,
rpath = $(patsubst -L%,-Wl$(comma)-rpath$(comma)%,$(filter -L%,$(shell $(MPICC) -show 2>/dev/null)))
core = $(OUT:.so=)-core.so
# A symbol by which the layer knows a core of its own version and interface.
stamp := hiercoll_$(firstword $(shell cat ../internal/version/VERSION ../internal/libhiercoll/hiercoll.h | cksum))

# Always rebuild: make cannot see that MPICC has changed, and go build tracks its own dependencies.
.PHONY: all layer core install clean
all: layer core

layer:
	@command -v $(firstword $(MPICC)) >/dev/null || { echo "$(MPICC) is not found: set MPICC to the compiler wrapper of the program's MPI" >&2; exit 1; }
	$(MPICC) -std=gnu11 -D_GNU_SOURCE -DCORE_FILE="\"$$(basename "$(core)")\"" -DCORE_STAMP='"$(stamp)"' -I../internal/libhiercoll $(CFLAGS) \
		-fPIC -ftls-model=initial-exec -fvisibility=hidden -shared -pthread -o "$(OUT)" *.c $(LDFLAGS) $(rpath) -ldl -lm

# Go preempts goroutines by sending itself SIGURG, which ends programs that take it for a fault, as PETSc does.
core:
	CGO_ENABLED=1 $(GO) build -buildmode=c-shared -buildvcs=false -o "$(core)" \
		-ldflags='-X=runtime.godebugDefault=asyncpreemptoff=1 -extldflags=-Wl,--defsym=$(stamp)=hierRun' ../internal/libhiercoll
	@rm -f "$(core:.so=.h)"

install: all
	install -D -m 755 -t "$(DESTDIR)$(PREFIX)/lib" "$(OUT)" "$(core)"

clean:
	rm -f "$(OUT)" "$(core)"
