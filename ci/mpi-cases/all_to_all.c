/* Every rank exchanges one word with every other, all at once: all_to_all [SECONDS]
 *
 * With SECONDS, rank 0 first stays out of MPI for that long while the others wait for any source. Waiting must not
 * leave a rank with more than a few further descriptors. */
#include <dirent.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { MOST_GAINED = 8 };

static int count_descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    int count = 0;
    while (readdir(folder)) {
        count++;
    }
    closedir(folder);
    return count;
}

static void wait_for_rank_0(int rank, int seconds) {
    int word = 0;
    MPI_Request any;
    MPI_Irecv(&word, 1, MPI_INT, MPI_ANY_SOURCE, 9, MPI_COMM_WORLD, &any);
    MPI_Barrier(MPI_COMM_WORLD);
    int before = count_descriptors();
    if (rank == 0) {
        sleep(seconds);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    int gained = count_descriptors() - before;
    if (gained > MOST_GAINED) {
        printf("rank %d has gained %d descriptors by waiting\n", rank, gained);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Send(&rank, 1, MPI_INT, rank, 9, MPI_COMM_WORLD);
    MPI_Wait(&any, MPI_STATUS_IGNORE);
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (argc > 1) {
        wait_for_rank_0(rank, atoi(argv[1]));
    }
    int *senders = calloc(ranks, sizeof *senders);
    MPI_Request *receives = calloc(2 * ranks, sizeof *receives), *sends = receives + ranks;
    for (int peer = 0; peer < ranks; peer++) {
        MPI_Irecv(&senders[peer], 1, MPI_INT, peer, 0, MPI_COMM_WORLD, &receives[peer]);
        MPI_Isend(&rank, 1, MPI_INT, peer, 0, MPI_COMM_WORLD, &sends[peer]);
    }
    MPI_Waitall(2 * ranks, receives, MPI_STATUSES_IGNORE);
    for (int peer = 0; peer < ranks; peer++) {
        if (senders[peer] != peer) {
            printf("rank %d got %d from rank %d\n", rank, senders[peer], peer);
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
    }
    return MPI_Finalize();
}
