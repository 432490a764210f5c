// What patterns.c needs of a stack. Each of ucx.c, mpi.c and fabric.c gives it through that stack's own interface.
#include <stddef.h>

enum { ANY = -1, MAX_RANKS = 64, MAX_POSTED = 2 * 4096 + 2, NAME_SIZE = 4096 };

extern int rank, ranks;

void need(int ok, const char *what);
// Hands in this rank's name, and fills in every rank's.
void exchange_names(const void *mine, size_t size, char all[][NAME_SIZE]);
// To be called after a poll that found nothing.
void idle(void);

// Sets `rank`, unless the command line has.
void stack_open(void);
void stack_progress(void);
void send_now(int to, int tag, void *buffer, size_t size);
void recv_now(int from, int tag, void *buffer, size_t size);
void post_send(int to, int tag, void *buffer, size_t size);
void post_recv(int from, int tag, void *buffer, size_t size);
// Waits for everything that was posted.
void wait_all(void);

// The collectives of all ranks, which only mpi.c has.
__attribute__((weak)) void barrier_all(void);
__attribute__((weak)) void broadcast_all(int root, void *buffer, size_t size);
__attribute__((weak)) void sum_all(double *values, size_t count);
