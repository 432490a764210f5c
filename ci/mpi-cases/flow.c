// MPI programs that strain flow control, matching and first contact. Each checks every byte and prints one line.
//
//   flow flood COUNT BYTES      blocking sends to a rank that takes none for a second; its memory must stay bounded
//   flow reverse COUNT BYTES    MPI_Isends that are received last first; it prints the time
//   flow pending COUNT BYTES    MPI_Isends that must all be started before the first is received
//   flow anyone COUNT BYTES     sends to a rank that names no source, and has not called their senders
//   flow pairs COUNT BYTES      an exchange between every two ranks
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

enum { MOST_MIB = 64, WINDOW = 1000 };

static int rank, ranks, count, bytes;

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "rank %d: %s\n", rank, what);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static char *fill(char *message, int number) {
    for (int i = 0; i < bytes; i++) message[i] = (number >> i % 3 * 8) + i;
    return message;
}

static void receive(char *room, int source, int tag, int number) {
    MPI_Recv(room, bytes, MPI_BYTE, source, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    require(!memcmp(room, fill(room + bytes, number), bytes), "a message is wrong");
}

static double peak_mib(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss / 1024.0;
}

static void flood(char *room) {
    MPI_Barrier(MPI_COMM_WORLD);
    for (int i = 0; rank == 0 && i < count; i++) MPI_Send(fill(room, i), bytes, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    if (rank != 1) return;
    double before = peak_mib(), end = MPI_Wtime() + 1;
    for (int found; MPI_Wtime() < end;) MPI_Iprobe(0, 1, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
    for (int i = 0; i < count; i++) receive(room, 0, 0, i);
    printf("the receiver grew by %.1f MiB\n", peak_mib() - before);
    require(peak_mib() - before < MOST_MIB, "the receiver's memory is not bounded");
}

static void reverse(char *room) {
    char *messages = malloc((size_t)count * bytes + 1);
    MPI_Request *requests = malloc(count * sizeof *requests);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int i = 0; rank == 0 && i < count; i++)
        MPI_Isend(fill(messages + (size_t)i * bytes, i), bytes, MPI_BYTE, 1, i, MPI_COMM_WORLD, &requests[i]);
    if (rank == 0) MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    for (int i = count - 1; rank == 1 && i >= 0; i--) receive(room, 0, i, i);
    if (rank == 1) printf("%.3f s\n", MPI_Wtime() - start);
}

static void pending(char *room) {
    char *messages = malloc((size_t)count * bytes + 1);
    MPI_Request *requests = malloc(count * sizeof *requests);
    for (int i = 0; rank == 0 && i < count; i++)
        MPI_Isend(fill(messages + (size_t)i * bytes, i), bytes, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[i]);
    MPI_Barrier(MPI_COMM_WORLD);
    // Many receives at a time, as each costs a round trip.
    for (int i = 0; rank == 1 && i < count; i++) {
        MPI_Irecv(messages + (size_t)i * bytes, bytes, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[i % WINDOW]);
        if ((i + 1) % WINDOW == 0 || i + 1 == count) MPI_Waitall(i % WINDOW + 1, requests, MPI_STATUSES_IGNORE);
    }
    if (rank == 0) MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; rank == 1 && i < count; i++)
        require(!memcmp(messages + (size_t)i * bytes, fill(room, i), bytes), "a message is wrong");
    if (rank == 1) printf("all arrived\n");
}

static void anyone(char *room) {
    for (int i = 0; i < count; i++) {
        if (rank > 0) MPI_Send(fill(room, i), bytes, MPI_BYTE, 0, i, MPI_COMM_WORLD);
        for (int other = 1; rank == 0 && other < ranks; other++) receive(room, MPI_ANY_SOURCE, i, i);
    }
    if (rank == 0) printf("all arrived\n");
}

static void pairs(char *room) {
    char *message = malloc(bytes + 1);
    for (int round = 0; round < count * (ranks - 1); round++) {
        int step = 1 + round % (ranks - 1), from = (rank + ranks - step) % ranks;
        MPI_Request request;
        MPI_Isend(fill(message, round + rank), bytes, MPI_BYTE, (rank + step) % ranks, 0, MPI_COMM_WORLD, &request);
        receive(room, from, 0, round + from);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) printf("all arrived\n");
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    require(argc == 4 && ranks >= 2, "usage: flow flood|reverse|pending|anyone|pairs COUNT BYTES, on two ranks or more");
    count = atoi(argv[2]), bytes = atoi(argv[3]);
    char *room = malloc(2 * bytes + 1);
    if (!strcmp(argv[1], "flood")) flood(room);
    else if (!strcmp(argv[1], "reverse")) reverse(room);
    else if (!strcmp(argv[1], "pending")) pending(room);
    else if (!strcmp(argv[1], "anyone")) anyone(room);
    else pairs(room);
    MPI_Finalize();
}
