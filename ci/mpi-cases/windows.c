// Prints what an MPI program sees of its host and of windows, which the choice of a provider must not change.
//
//   windows single|multiple     the level of threading to ask for
#include <mpi.h>
#include <stdio.h>
#include <string.h>

static int rank, ranks;

// Each rank adds to its right neighbour's word, and then reads it back.
static void exercise(const char *flavor, int error, MPI_Win window, long *word) {
    long addend = rank + 1, seen = -1;
    int right = (rank + 1) % ranks, *model, found;
    if (error) {
        printf("sees: no window from %s\n", flavor);
        return;
    }
    MPI_Win_get_attr(window, MPI_WIN_MODEL, &model, &found);
    *word = 100;
    MPI_Win_fence(0, window);
    MPI_Accumulate(&addend, 1, MPI_LONG, right, 0, 1, MPI_LONG, MPI_SUM, window);
    MPI_Win_fence(0, window);
    MPI_Get(&seen, 1, MPI_LONG, right, 0, 1, MPI_LONG, window);
    MPI_Win_fence(0, window);
    printf("sees: %ld through %s, unified %d\n", seen, flavor, found && *model == MPI_WIN_UNIFIED);
    MPI_Win_free(&window);
}

static void share(void) {
    MPI_Comm host;
    MPI_Win window;
    MPI_Aint size;
    int neighbours, unit;
    long *word;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &neighbours);
    printf("sees: %d ranks on its host\n", neighbours);
    if (MPI_Win_allocate_shared(sizeof *word, sizeof *word, MPI_INFO_NULL, host, &word, &window)) {
        printf("sees: no shared window\n");
        return;
    }
    *word = 31 + rank;
    MPI_Win_fence(0, window);
    MPI_Win_shared_query(window, 0, &size, &unit, &word);
    printf("sees: %ld in the shared window\n", *word);
    MPI_Win_fence(0, window);
    MPI_Win_free(&window);
    MPI_Comm_free(&host);
}

int main(int argc, char **argv) {
    int level, error;
    long own, *word;
    MPI_Win window;
    MPI_Init_thread(&argc, &argv, argc > 1 && !strcmp(argv[1], "multiple") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &level);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    printf("sees: threading level %d\n", level);
    share();
    error = MPI_Win_allocate(sizeof *word, sizeof *word, MPI_INFO_NULL, MPI_COMM_WORLD, &word, &window);
    exercise("MPI_Win_allocate", error, window, word);
    error = MPI_Win_create(&own, sizeof own, sizeof own, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    exercise("MPI_Win_create", error, window, &own);
    MPI_Finalize();
}
