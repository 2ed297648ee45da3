/* Signals, children and libraries, each around a known number of FLOP. The first argument picks one. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <math.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>
#define KERNEL __attribute__((noinline, noclone))

static volatile double sink;
static volatile long ticks, steps;
static sigjmp_buf escape;

KERNEL double spin(int n, double x) {
    while (n-- > 0) /* spin */
        x = x * 0.999;
    return x;
}

KERNEL void endless(void) {
    for (long i = 1;; i++) { /* endless */
        sink = sink + 1;
        steps = i;
    }
}

KERNEL void walk_off(volatile double *p) {
    for (long i = 0;; i++) /* walk_off */
        p[i] = p[i] + 1;
}

KERNEL double peek(volatile double *p) { return *p + 1; }

static void on_tick(int number) { ticks++, sink = spin(10, 1); }
static void on_alarm(int number) { siglongjmp(escape, 1); }
static void on_fault(int number) {
    void *frames[16];
    printf("%d frames\n", backtrace(frames, 16));
    siglongjmp(escape, 1);
}
static void every(long microseconds, long again, void (*handler)(int)) {
    signal(SIGALRM, handler);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, again}, {0, microseconds}}, NULL);
}
static void *run_endless(void *unused) { return endless(), NULL; }
static void *wait_for_nothing(void *unused) {
    struct epoll_event event;
    printf("epoll_wait %d\n", epoll_wait(epoll_create1(0), &event, 1, 300));
    return NULL;
}

int main(int argc, char **argv) {
    const char *mode = argv[1];
    pthread_t thread;
    if (!strcmp(mode, "timer")) {
        every(1000, 1000, on_tick);
        sink = spin(100000000, 1);
        every(0, 0, SIG_IGN);
        printf("%ld\n", ticks);
    } else if (!strcmp(mode, "escape")) {
        if (!sigsetjmp(escape, 1))
            every(100000, 0, on_alarm), endless();
        printf("%ld\n", steps);
    } else if (!strcmp(mode, "fault") || !strcmp(mode, "crash")) {
        static char pages[3 << 12] __attribute__((aligned(1 << 12)));
        extern int mprotect(void *, size_t, int);
        mprotect(pages + (2 << 12), 1 << 12, 0);
        if (!strcmp(mode, "fault"))
            signal(SIGSEGV, on_fault);
        if (!sigsetjmp(escape, 1))
            walk_off((double *)pages);
    } else if (!strcmp(mode, "abandon")) {
        pthread_create(&thread, NULL, run_endless, NULL);
        while (steps < 1000000)
            usleep(1000);
    } else if (!strcmp(mode, "epoll")) {
        pthread_create(&thread, NULL, wait_for_nothing, NULL);
        usleep(100000);
        sink = spin(1000, strtod("1.5", NULL));
        pthread_join(thread, NULL);
    } else if (!strcmp(mode, "timeout")) { /* new functions keep coming while a thread waits */
        double (*functions[])(double) = {sin, cos, tan, exp, log, erf, cbrt, asin, acos, atan, sinh, cosh, tanh};
        pthread_create(&thread, NULL, wait_for_nothing, NULL);
        for (int i = 0; i < 13; i++)
            usleep(100000), sink = functions[i](0.5);
        printf("ended %d\n", pthread_tryjoin_np(thread, NULL));
    } else if (!strcmp(mode, "fork")) {
        sink = spin(1000, 1);
        for (int child = 0; child < 3; child++)
            if (fork() == 0)
                _exit(spin(1000, sink) > 1);
        while (wait(NULL) > 0)
            ;
        fflush(stdout);
        printf("%d\n", system("exit 3") >> 8);
    } else if (!strcmp(mode, "leaves")) {
        signal(SIGSEGV, on_fault);
        if (!sigsetjmp(escape, 1))
            for (long i = 0;; i++)
                sink = peek(i < 30000000 ? &sink : NULL), sink = i & 7 ? sink : cos(i);
        printf("%a\n", sink);
    } else if (!strcmp(mode, "exec")) {
        sink = spin(500, 1);
        execl(argv[0], argv[0], "fork", NULL);
    } else if (!strcmp(mode, "plugin")) {
        for (int round = 0; round < 3; round++) {
            void *library = dlopen(argv[2], RTLD_NOW);
            printf("%a\n", ((double (*)(int, double))dlsym(library, "spin"))(1000, 1));
            dlclose(library);
        }
    }
    return 0;
}
