// MPI programs of four ranks that never end, each for one cause, for `weftline inspect` to name.
//
//   hang sends       ranks 0 to 2 send to the next in a ring, and nobody receives
//   hang synchronous the same with one MPI_Ssend each
//   hang tags        rank 0 receives tag 8 from rank 3, which has sent tag 7
//   hang probe       the same with MPI_Probe, on a communicator whose ranks are reversed
//   hang computing   rank 2 never comes to the barrier
//   hang exited      rank 2 exits, and rank 0 receives from any source
//   hang stalled     no packet reaches rank 3 over TCP any more
//   hang healthy     the ranks go on exchanging messages, with a receive and a message left waiting
#include <mpi.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

static int rank;
static char message[1000];

static void send_to(int other, int tag, MPI_Comm comm) { MPI_Send(message, sizeof message, MPI_BYTE, other, tag, comm); }

static void receive_from(int other, int tag) {
    MPI_Recv(message, sizeof message, MPI_BYTE, other, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

// This process's TCP sockets then drop each packet whose time to live is below the greatest, which is every one.
static void drop_all_packets(void) {
    for (int socket = 0; socket < 256; socket++) {
        // Bytes that are not acknowledged yet would stall further paths.
        for (int bytes; ioctl(socket, TIOCOUTQ, &bytes) == 0 && bytes > 0;) usleep(1000);
        setsockopt(socket, IPPROTO_IP, IP_MINTTL, &(int){255}, sizeof(int));
    }
}

static void go_on_exchanging(void) {
    MPI_Request at_the_end;
    MPI_Irecv(NULL, 0, MPI_BYTE, rank ^ 1, 98, MPI_COMM_WORLD, &at_the_end);
    send_to(rank ^ 1, 99, MPI_COMM_WORLD);
    for (;;) {
        MPI_Allreduce(MPI_IN_PLACE, message, sizeof message, MPI_BYTE, MPI_BOR, MPI_COMM_WORLD);
        usleep(5000);
    }
}

int main(int argc, char **argv) {
    MPI_Comm reversed;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &reversed);
    MPI_Alltoall(MPI_IN_PLACE, 0, MPI_BYTE, message, sizeof message / 4, MPI_BYTE, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
    puts("this rank is ready");
    fflush(stdout);

    const char *cause = argv[1];
    if (!strcmp(cause, "sends")) {
        while (rank < 3) send_to((rank + 1) % 3, 5, MPI_COMM_WORLD);
    } else if (!strcmp(cause, "synchronous")) {
        if (rank < 3) MPI_Ssend(message, sizeof message, MPI_BYTE, (rank + 1) % 3, 5, MPI_COMM_WORLD);
    } else if (!strcmp(cause, "tags")) {
        if (rank == 3) send_to(0, 7, MPI_COMM_WORLD);
        if (rank == 0) receive_from(3, 8);
    } else if (!strcmp(cause, "probe")) {
        if (rank == 3) send_to(3, 7, reversed);
        if (rank == 0) MPI_Probe(0, 8, reversed, MPI_STATUS_IGNORE);
    } else if (!strcmp(cause, "computing")) {
        for (volatile int spins = rank == 2; spins;) {}
    } else if (!strcmp(cause, "exited")) {
        // A send to rank 2, or a receive that names it, might fail and so end the job.
        for (int other = 0; rank == 2 && other < 4; other++)
            if (other != 2) receive_from(other, 1);
        if (rank == 2) _exit(0);
        send_to(2, 1, MPI_COMM_WORLD);
        receive_from(rank == 0 ? MPI_ANY_SOURCE : 0, 2);
    } else if (!strcmp(cause, "stalled")) {
        if (rank == 3) {
            receive_from(0, 1);
            drop_all_packets();
            send_to(0, 2, MPI_COMM_WORLD);
            receive_from(0, 3);
        } else if (rank == 0) {
            send_to(3, 1, MPI_COMM_WORLD);
            receive_from(3, 2);
            send_to(3, 3, MPI_COMM_WORLD);
        }
        receive_from(rank == 0 ? 3 : 0, 4);
    } else {
        go_on_exchanging();
    }
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
}
