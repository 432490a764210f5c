// The race's driver for an MPI.
#include <mpi.h>

#include "stack.h"

static MPI_Request requests[MAX_POSTED];
static int posted;

void stack_open(void) {
    static char names[MAX_RANKS][NAME_SIZE];
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    exchange_names("", 0, names);
}

void stack_progress(void) {
    int found;
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
}

void send_now(int to, int tag, void *buffer, size_t size) { MPI_Send(buffer, size, MPI_BYTE, to, tag, MPI_COMM_WORLD); }

void recv_now(int from, int tag, void *buffer, size_t size) {
    MPI_Recv(buffer, size, MPI_BYTE, from, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

void post_send(int to, int tag, void *buffer, size_t size) {
    MPI_Isend(buffer, size, MPI_BYTE, to, tag, MPI_COMM_WORLD, &requests[posted++]);
}

void post_recv(int from, int tag, void *buffer, size_t size) {
    MPI_Irecv(buffer, size, MPI_BYTE, from == ANY ? MPI_ANY_SOURCE : from, tag, MPI_COMM_WORLD, &requests[posted++]);
}

void wait_all(void) { MPI_Waitall(posted, requests, MPI_STATUSES_IGNORE), posted = 0; }

void barrier_all(void) { MPI_Barrier(MPI_COMM_WORLD); }

void broadcast_all(int root, void *buffer, size_t size) { MPI_Bcast(buffer, size, MPI_BYTE, root, MPI_COMM_WORLD); }

void sum_all(double *values, size_t count) { MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD); }
