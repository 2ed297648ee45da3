/* The same work under OpenMP, and in many short-lived threads. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

static int n;
static double *a;

__attribute__((noinline)) void sweep(void) {
#pragma omp parallel for num_threads(6) schedule(dynamic, 1000)
    for (int i = 0; i < n; i++) /* parallel */
        a[i] = a[i] * 0.5 + 1;
}

void *worker(void *result) {
    volatile double x = 1;
    for (int i = 0; i < n; i++) /* worker */
        x = x * 0.5 + 1;
    *(double *)result = x;
    return NULL;
}

int main(int argc, char **argv) {
    n = atoi(argv[1]);
    a = calloc(n, sizeof *a);
    for (int repeat = 0; repeat < 5; repeat++)
        sweep();
    double results[12];
    for (int round = 0; round < 4; round++) {
        pthread_t threads[12];
        for (int t = 0; t < 12; t++)
            pthread_create(&threads[t], NULL, worker, &results[t]);
        for (int t = 0; t < 12; t++)
            pthread_join(threads[t], NULL);
    }
    printf("%a %a\n", a[n - 1], results[11]);
}
