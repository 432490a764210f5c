// Tells how far apart CPUs 0 and 1 are just now, since the host of a virtual machine moves them between caches.
// For each line of input it prints the nanoseconds that a cache line takes from one to the other.
#define _GNU_SOURCE
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { BURSTS = 5, TRIPS = 200 };

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e9 + t.tv_nsec;
}

int main(void) {
    _Atomic int *turn = mmap(0, sizeof *turn, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int wake[2];
    if (turn == MAP_FAILED || pipe(wake)) return perror("placement"), 1;
    int child = !fork();
    close(wake[child]);
    cpu_set_t cpu;
    CPU_ZERO(&cpu);
    CPU_SET(child, &cpu);
    if (sched_setaffinity(0, sizeof cpu, &cpu)) return perror("placement"), 1;
    for (char byte; read(child ? wake[0] : 0, &byte, 1) == 1 && (child || write(wake[1], &byte, 1) == 1);) {
        double least = 1e18;
        for (int burst = 0; burst < BURSTS; burst++) {
            double start = now();
            for (int trip = 0; trip < TRIPS; trip++) {
                while (*turn != child) {}
                atomic_store_explicit(turn, !child, memory_order_release);
            }
            double each = (now() - start) / TRIPS / 2;
            if (each < least) least = each;
        }
        if (!child) dprintf(1, "%.0f\n", least);
    }
}
