// An OpenSHMEM program: puts, gets, atomics, a lock and a reduction, on the symmetric heap and on global variables.
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>

enum { WORDS = 100000, TURNS = 200 };

static long lock, guarded, counter, flag, own, sum, sync_words[SHMEM_REDUCE_SYNC_SIZE];
static long work[SHMEM_REDUCE_MIN_WRKDATA_SIZE];

static void require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "%s\n", what);
    shmem_global_exit(1);
}

int main(void) {
    for (int at = 0; at < SHMEM_REDUCE_SYNC_SIZE; at++) sync_words[at] = SHMEM_SYNC_VALUE;
    shmem_init();
    int me = shmem_my_pe(), count = shmem_n_pes(), right = (me + 1) % count, left = (me + count - 1) % count;
    long *heap = shmem_malloc((WORDS + 1) * sizeof *heap), *mine = malloc(WORDS * sizeof *mine);
    heap[WORDS] = 0;
    shmem_barrier_all();

    for (long at = 0; at < WORDS; at++) mine[at] = at * count + me;
    shmem_long_put(heap, mine, WORDS, right);
    shmem_fence();
    shmem_long_p(&flag, 1, right);
    shmem_long_wait_until(&flag, SHMEM_CMP_EQ, 1);
    for (long at = 0; at < WORDS; at++) require(heap[at] == at * count + left, "a flag has overtaken its put");
    shmem_barrier_all();
    shmem_long_get(mine, heap, WORDS, right);
    for (long at = 0; at < WORDS; at++) require(mine[at] == at * count + me, "a get is wrong");

    for (int turn = 0; turn < TURNS; turn++) {
        shmem_long_atomic_add(&counter, 1, 0);
        shmem_long_atomic_fetch_add(&heap[WORDS], 2, 0);
        if (turn % 10) continue;
        shmem_set_lock(&lock);
        shmem_long_p(&guarded, shmem_long_g(&guarded, 0) + 1, 0);
        shmem_quiet();
        shmem_clear_lock(&lock);
    }
    shmem_barrier_all();
    require(me || (counter == TURNS * count && heap[WORDS] == 2 * counter), "an atomic is lost");
    require(me || guarded == TURNS / 10 * count, "the lock has admitted two");

    own = me + 1;
    shmem_barrier_all();
    shmem_long_sum_to_all(&sum, &own, 1, 0, 0, count, work, sync_words);
    require(sum == count * (count + 1) / 2, "the sum is wrong");
    puts("all as it should be");
    fflush(stdout);
    shmem_finalize();
}
