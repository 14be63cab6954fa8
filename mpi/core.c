// Loading the Go core into a process that knows nothing of Go.
//
// The core is a file of its own, loaded in MPI_Init. LD_PRELOAD also reaches the shells that start a
// rank and the programs that a rank starts, and those must not get Go's threads and signal handlers.
#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "layer.h"
#include "stacks.h"

struct core core;

// Go's threads unblock these signals whatever mask they inherit. Without SA_ONSTACK, a handler such as gprof's would overflow a goroutine's stack.
static void move_handlers_to_signal_stacks(void) {
	const int signals[] = {SIGPROF, SIGCHLD, SIGRTMIN};
	for (size_t i = 0; i < sizeof signals / sizeof *signals; i++) {
		struct sigaction action;
		sigaction(signals[i], NULL, &action);
		if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN || action.sa_flags & SA_ONSTACK) continue;
		action.sa_flags |= SA_ONSTACK;
		sigaction(signals[i], &action, NULL);
	}
}

struct thread_state shield_thread(void) {
	struct thread_state before;
	sigset_t all;
	move_handlers_to_signal_stacks(); // each time, since the program may have installed one since
	sigfillset(&all);
	pthread_sigmask(SIG_BLOCK, &all, &before.signals);
	fegetenv(&before.floats);
	fesetenv(FE_DFL_ENV);
	return before;
}

void restore_thread(const struct thread_state *state) {
	fesetenv(&state->floats);
	pthread_sigmask(SIG_SETMASK, &state->signals, NULL);
}

// open_keeping_signals is dlopen, but restores the signal handlers that Go replaces: Open MPI, a JVM and Fortran's runtime each
// handle SIGSEGV themselves. Go's threads inherit a mask that blocks all signals, so the program's handlers do not run on them.
static void *open_keeping_signals(const char *path) {
	static struct sigaction actions[NSIG];
	struct thread_state state = shield_thread(); // first, so that the saved actions include the SA_ONSTACK that it adds
	for (int signal = 1; signal < NSIG; signal++) sigaction(signal, NULL, &actions[signal]);
	void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
	for (int signal = 1; signal < NSIG; signal++) {
		// Go must survive a write to a closed socket. It passes on a SIGPIPE that is not its own.
		bool go_needs_it = signal == SIGPIPE && actions[signal].sa_handler != SIG_IGN;
		struct sigaction now;
		if (go_needs_it || sigaction(signal, NULL, &now) != 0) continue;
		if (now.sa_handler != actions[signal].sa_handler || now.sa_flags != actions[signal].sa_flags) sigaction(signal, &actions[signal], NULL);
	}
	restore_thread(&state);
	return library;
}

// Go ends the process if it runs out of memory or of threads, which some schedulers limit. It reserves over 1 GiB of addresses, and more with each thread.
static bool can_map(size_t bytes, int protection) {
	void *trial = mmap(NULL, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	return trial != MAP_FAILED && munmap(trial, bytes) == 0;
}

static void *await_unlock(void *lock) {
	pthread_mutex_lock(lock);
	pthread_mutex_unlock(lock);
	return NULL;
}

static bool can_start_threads(void) {
	enum { THREADS = 24, SMALL_STACK = 1 << 20 };
	pthread_t threads[THREADS];
	pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	pthread_attr_t attributes;
	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, SMALL_STACK + thread_local_bytes());
	int started = 0;
	pthread_mutex_lock(&lock);
	SHIELDED(while (started < THREADS && pthread_create(&threads[started], &attributes, await_unlock, &lock) == 0) started++);
	pthread_mutex_unlock(&lock);
	for (int i = 0; i < started; i++) pthread_join(threads[i], NULL);
	pthread_attr_destroy(&attributes);
	return started == THREADS;
}

// load_core loads the core. It returns NULL on success, or else the reason for the failure.
const char *load_core(void) {
	static char why[MAX_TEXT];
	char own[PATH_MAX], path[PATH_MAX + sizeof CORE_FILE];
	Dl_info self;
	if (!dladdr(&core, &self) || !realpath(self.dli_fname, own)) return "its own file is not found; give LD_PRELOAD an absolute path";
	if (!can_map((size_t)4 << 30, PROT_NONE)) return "it has under 4 GiB of address space left; raise the limit with `ulimit -v`";
	if (!can_map((size_t)512 << 20, PROT_READ | PROT_WRITE)) return "it has room for under 512 MiB more data; raise the limit with `ulimit -d`";
	if (!can_start_threads()) return "it may not start enough threads; raise the limit with `ulimit -u`, or that of its cgroup";
	snprintf(path, sizeof path, "%s/%s", dirname(own), CORE_FILE);
	void *library = open_keeping_signals(path);
	if (library != NULL && dlsym(library, CORE_STAMP) == NULL) return CORE_FILE " is of another version of hiercoll; install the two files that make builds together";
#define AND_IS_FOUND(name) &&(core.name = dlsym(library, #name))
	bool is_whole = library != NULL CORE_FUNCTIONS(AND_IS_FOUND);
	if (is_whole) return NULL;
	snprintf(why, sizeof why, "%s; keep the two files that make builds in one folder, on every node", dlerror());
	return why;
}

// next_library returns a handle of the next loaded library whose file's name has a prefix, or NULL. The cursor starts as NULL.
void *next_library(const char *prefix, const void **cursor) {
	const struct link_map *library = *cursor;
	if (library == NULL && dlinfo(dlopen(NULL, RTLD_LAZY), RTLD_DI_LINKMAP, &library) != 0) return NULL;
	while ((library = library->l_next) != NULL) {
		const char *slash = strrchr(library->l_name, '/');
		*cursor = library;
		if (slash != NULL && strncmp(slash + 1, prefix, strlen(prefix)) == 0) return dlopen(library->l_name, RTLD_LAZY | RTLD_NOLOAD);
	}
	return NULL;
}

// prepare_thread comes before a call into the core that is not SHIELDED.
void prepare_thread(void) {
	static _Thread_local bool is_prepared;
	if (!is_prepared) SHIELDED(core.hierPrepareThread());
	is_prepared = true;
}

// run_in_core reports whether the call has succeeded.
bool run_in_core(hier_group group, const struct hier_call *call) {
	prepare_thread();
	return core.hierRun(&(struct hier_request){group, 0, 1, *call});
}

// copy_failure gives a group's error, if it has one.
enum hier_error_kind copy_failure(hier_group group, char text[MAX_TEXT]) {
	struct hier_error error = {.text = text, .text_limit = MAX_TEXT};
	SHIELDED(core.hierFailure(group, &error));
	return error.kind;
}
