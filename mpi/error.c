// The core's errors become MPI's, and go to the communicator's handler.
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "layer.h"

// Seconds that the survivors wait after a rank's death, so that the launcher ends the job with the dead rank's exit status.
enum { LAUNCHERS_TURN = 5 };

// Milliseconds that the launcher gets to read a fatal error from stderr.
enum { LAUNCHERS_READ = 1000 };

// print_last_error waits until the launcher has read the text. MPICH's launcher drops what is still in the pipe when a rank aborts.
static void print_last_error(const char *text) {
	struct stat file;
	fprintf(stderr, "%s\n", text);
	fflush(stderr);
	if (fstat(STDERR_FILENO, &file) != 0 || !S_ISFIFO(file.st_mode)) return;
	for (int waited = 0, unread; waited < LAUNCHERS_READ && ioctl(STDERR_FILENO, FIONREAD, &unread) == 0 && unread > 0; waited++) usleep(1000);
}

// word_error prefixes the core's error with "hiercoll:". Outside MPI_COMM_WORLD, it adds the communicator's name and how ranks are numbered.
static void word_error(const struct group *g, const char *cause, char text[MAX_TEXT]) {
	int length = snprintf(text, MAX_TEXT, "hiercoll: %.*s", MAX_TEXT - 2 * MAX_NAME, cause);
	char name[MAX_NAME];
	name_communicator(g->comm, name);
	if (g->comm != MPI_COMM_WORLD) snprintf(text + length, MAX_TEXT - length, " [in %s; ranks are those of MPI_COMM_WORLD]", name);
}

static bool errors_are_fatal(MPI_Comm comm) {
	MPI_Errhandler handler;
	PMPI_Comm_get_errhandler(comm, &handler);
	bool is_fatal = handler == MPI_ERRORS_ARE_FATAL;
#ifdef MPI_ERRORS_ABORT
	is_fatal = is_fatal || handler == MPI_ERRORS_ABORT;
#endif
	PMPI_Errhandler_free(&handler);
	return is_fatal;
}

// error_code makes a code whose string is as much of text as MPI keeps.
static int error_code(char *text) {
	int class, code;
	if (PMPI_Add_error_class(&class) != MPI_SUCCESS || PMPI_Add_error_code(class, &code) != MPI_SUCCESS) return MPI_ERR_OTHER;
	text[MPI_MAX_ERROR_STRING - 1] = '\0';
	PMPI_Add_error_string(code, text);
	return code;
}

// raise_failure passes the core's error to the communicator's handler. All later calls repeat the error, so they reuse its error code.
int raise_failure(struct call *call) {
	struct group *g = call->group;
	char cause[MAX_TEXT], text[MAX_TEXT];
	enum hier_error_kind kind = copy_failure(g->number, cause);
	word_error(g, cause, text);
	if (errors_are_fatal(call->comm)) {
		if (kind == HIER_ERROR_DIED) sleep(LAUNCHERS_TURN);
		print_last_error(text); // MPI's own report is cut short, and often lost as the job ends
	}
	if (g->error_code == MPI_SUCCESS) g->error_code = error_code(text);
	int code = end_call(call, g->error_code); // before the handler, which may make other calls
	PMPI_Comm_call_errhandler(call->comm, code);
	return code;
}

// raise_from_outside handles a call that is stuck in MPI because the ranks' calls differ. It runs on one of the core's threads, which
// MPI's thread level may forbid. So it calls the error handler only if the handler is fatal; the job would otherwise hang.
void raise_from_outside(struct hier_layer *layer, char *cause) {
	const struct group *g = (struct group *)layer;
	char text[MAX_TEXT];
	if (!errors_are_fatal(g->comm)) return;
	word_error(g, cause, text);
	print_last_error(text);
	PMPI_Comm_call_errhandler(g->comm, MPI_ERR_OTHER);
}
