// Scenarios in which something goes wrong, or the process is an awkward host.
#include <signal.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>

#include "program.h"

static int data[1 << 19];

static bool has(const char *word) { return strstr(argument, word) != NULL; }

static int handled_code;

static void note_error(MPI_Comm *comm, int *code, ...) { (void)comm, handled_code = *code; }

static void handle_errors(MPI_Comm comm) {
	MPI_Errhandler handler;
	MPI_Comm_create_errhandler(note_error, &handler);
	MPI_Comm_set_errhandler(comm, handler);
}

static void print_error(int code) {
	char text[MPI_MAX_ERROR_STRING];
	int length;
	CHECK(code != MPI_SUCCESS && code == handled_code, "the call gave %d, and the handler got %d", code, handled_code);
	MPI_Error_string(code, text, &length);
	printf("rank %d got: %s\n", rank, text);
}

// mismatch has the last rank make another call than the rest.
void mismatch(void) {
	MPI_Comm comm = WORLD;
	bool is_odd = rank == size - 1;
	if (has("split")) {
		MPI_Comm_split(WORLD, rank > 0, 0, &comm);
		MPI_Comm_set_name(comm, "solver");
		if (rank == 0) return;
	}
	for (int i = 0; has("late") && i < 100; i++) sum_on(comm, 1000);
	if (!has("fatal")) handle_errors(comm);
	int code = has("count") ? MPI_Allreduce(MPI_IN_PLACE, data, 1000 + is_odd, MPI_INT, MPI_SUM, comm)
		: has("op") ? MPI_Allreduce(MPI_IN_PLACE, data, 1, MPI_INT, is_odd ? MPI_MAX : MPI_SUM, comm)
		: has("blocks") ? MPI_Allgather(input, 1000 - is_odd, MPI_INT, data, 1000, MPI_INT, comm)
		: has("root") ? MPI_Bcast(data, 1, MPI_INT, is_odd ? 0 : size - 1, comm)
		: has("collective") ? is_odd ? MPI_Barrier(comm) : MPI_Allreduce(MPI_IN_PLACE, data, 1, MPI_INT, MPI_SUM, comm)
		: MPI_Bcast(data, is_odd ? 1 : sizeof data / sizeof *data, MPI_INT, 0, comm); // the two sides of a threshold
	print_error(code);
	if (has("threshold")) { // the last rank is stuck in MPI
		while (access(getenv("GATE"), F_OK) != 0) usleep(10000); // an abort may drop what the test has not read yet
		PMPI_Abort(WORLD, 3);
	}
	print_error(MPI_Allreduce(MPI_IN_PLACE, data, 1000, MPI_INT, MPI_SUM, comm));
}

static MPI_Comm doomed;

static void free_doomed(MPI_Comm *comm, int *code, ...) { (void)comm, (void)code, MPI_Comm_free(&doomed); }

// crossed makes two Bcasts in the other order on rank 1, which MPI lets pass if they are short.
void crossed(void) {
	MPI_Comm copies[2];
	for (int i = 0; i < 2; i++) MPI_Comm_dup(WORLD, &copies[i]);
	for (int i = 0; i < 2; i++) MPI_Bcast(data, 1, MPI_INT, 0, copies[i ^ (rank == 1)]);
}

// freeing_handler frees a communicator that is set up, inside a call that has gone to MPI.
void freeing_handler(void) {
	MPI_Errhandler handler;
	MPI_Comm_dup(WORLD, &doomed);
	MPI_Comm_create_errhandler(free_doomed, &handler);
	MPI_Comm_set_errhandler(doomed, handler);
	for (int i = 0; i < 70; i++) sum_on(doomed, 2000);
	MPI_Allreduce(MPI_IN_PLACE, data, 1000, MPI_FLOAT, MPI_BAND, doomed);
	CHECK(doomed == MPI_COMM_NULL, "the handler has not run");
}

// late_rank has rank 1 make its call only once a file exists.
void late_rank(void) {
	handle_errors(WORLD);
	sum_on(WORLD, 1000);
	if (rank == 0) puts("running");
	while (rank == 1 && access(argument, F_OK) != 0) usleep(10000);
	int code = MPI_Allreduce(MPI_IN_PLACE, data, 1000, MPI_INT, MPI_SUM, WORLD);
	if (code != MPI_SUCCESS) print_error(code);
}

// steps has all ranks compute between two calls, until a file exists.
void steps(void) {
	sum_on(WORLD, 1000);
	if (rank == 0) puts("running");
	while (access(argument, F_OK) != 0) usleep(10000);
	sum_on(WORLD, 100000);
}

void abort_job(void) {
	sum_on(WORLD, 1000);
	if (rank == 1) usleep(100000), has("exit") ? _exit(42) : (void)MPI_Abort(WORLD, 42);
	sum_on(WORLD, 1000);
}

static volatile sig_atomic_t alarms;

static void use_much_stack(int signal) {
	volatile char frame[48 << 10];
	for (size_t i = 0; i < sizeof frame; i += 8) frame[i] = signal;
	alarms++;
}

static void on_fault(int signal) { _exit(signal); }

__attribute__((constructor)) static void install_first_handler(void) { signal(SIGBUS, on_fault); }

// signals checks that handlers are as the program left them, and then interrupts calls with one that knows nothing of Go.
void signals(void) {
	struct sigaction action;
	sigaction(SIGBUS, NULL, &action);
	CHECK(action.sa_handler == on_fault && !(action.sa_flags & SA_ONSTACK), "SIGBUS has another handler");
	signal(SIGALRM, use_much_stack);
	setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL);
	for (int enough = 0, call = 0; !enough; call++) {
		sum_on(WORLD, call % 10 ? 1000 : 200000);
		data[0] = alarms > 1000;
		MPI_Allreduce(MPI_IN_PLACE, data, 1000, MPI_INT, MPI_MIN, WORLD);
		enough = data[0];
	}
	setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);

	// A child gets LD_PRELOAD too, but not Go.
	CHECK(system("grep -q hiercoll-mpi.so /proc/$$/maps && ! grep -q core.so /proc/$$/maps") == 0, "a shell has the wrong libraries");
	if (fork() == 0) _exit(0);
	wait(NULL);
	sum_on(WORLD, 1000);
}

static void take_sample(int signal) {
	volatile char frame[16 << 10];
	for (size_t i = 0; i < sizeof frame; i += 8) frame[i] = signal;
}

// profiled has a handler like gprof's. The test has blocked the signals, so only Go's threads take them, which set-up keeps busy.
void profiled(void) {
	const int unblocked_by_go[] = {SIGPROF, SIGCHLD, SIGRTMIN};
	for (int i = 0; i < 3; i++) {
		timer_t timer;
		signal(unblocked_by_go[i], take_sample);
		timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = unblocked_by_go[i]}, &timer);
		timer_settime(timer, 0, &(struct itimerspec){{0, 500000}, {0, 500000}}, NULL);
		for (int turn = 0; turn < 10; turn++) {
			MPI_Comm comm;
			MPI_Comm_dup(WORLD, &comm);
			sum_on(comm, 1000);
			MPI_Comm_free(&comm);
		}
		timer_delete(timer);
	}
}

// urgent makes SIGURG fatal, as PETSc does, and keeps Go busy for long enough that it would preempt its goroutines.
void urgent(void) {
	signal(SIGURG, on_fault);
	for (int turn = 0; turn < 8; turn++) {
		MPI_Comm comm;
		MPI_Comm_split(WORLD, 0, (rank + turn) % size, &comm);
		if (rank == 0) usleep(30000);
		for (int call = 0; call < 100; call++) sum_on(comm, 1 << 18);
	}
}

// survivors outlives a rank by Open MPI's fault tolerance.
void survivors(void) {
	MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
	MPI_Barrier(WORLD);
	if (rank == 1) raise(SIGKILL);
	CHECK(MPI_Allreduce(MPI_IN_PLACE, data, 1000, MPI_INT, MPI_SUM, WORLD) != MPI_SUCCESS, "a sum with a dead rank has succeeded");
	puts("done");
	fflush(stdout);
	_exit(0); // after a death, Open MPI's own MPI_Finalize hangs now and then
}
