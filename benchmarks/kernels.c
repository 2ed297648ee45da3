/* Hot loops of different kinds. Usage: kernels NAME REPEATS. Prints the kernel's own CPU time. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#define KERNEL __attribute__((noinline)) void

enum { LARGE = 1 << 23, SMALL = 1 << 10, SIDE = 256 };
double a[LARGE], b[LARGE], c[LARGE];
int index_of[LARGE], row_start[LARGE / 4];

KERNEL triad(long repeats, int n) {
    for (long r = 0; r < repeats; r++) {
#pragma omp parallel for if (n > SMALL)
        for (int i = 0; i < n; i++)
            a[i] = b[i] + r * c[i];
    }
}

KERNEL product(long repeats, int n) {
    for (long r = 0; r < repeats; r++)
        for (int i = 0; i < n; i++)
            for (int j = 0; j < n; j++) {
                double sum = r;
                for (int k = 0; k < n; k++)
                    sum += b[i * n + k] * c[k * n + j];
                a[i * n + j] = sum;
            }
}

KERNEL stencil(long repeats, int n) {
    for (long r = 0; r < repeats; r++)
        for (int i = 1; i < n - 1; i++)
            for (int j = 1; j < n - 1; j++)
                a[i * n + j] = r + b[i * n + j - 1] + b[i * n + j + 1] + b[(i - 1) * n + j] + b[(i + 1) * n + j];
}

KERNEL sparse(long repeats, int n) {
    for (long r = 0; r < repeats; r++)
        for (int row = 0; row < n; row++) {
            double sum = r;
            for (int k = row_start[row]; k < row_start[row + 1]; k++)
                sum += b[k] * c[index_of[k]];
            a[row] = sum;
        }
}

KERNEL branches(long repeats, int n) {
    for (long r = 0; r < repeats; r++)
        for (int i = 0; i < n; i++) {
            if (index_of[i] & 64)
                a[i] = sqrt(b[i] + r);
            else if (index_of[i] & 3)
                a[i] = b[i] * c[i];
        }
}

KERNEL math_calls(long repeats, int n) {
    for (long r = 0; r < repeats; r++)
        for (int i = 0; i < n; i++)
            a[i] = exp(-b[i]) * cos(c[i] + r);
}

__attribute__((noinline)) double distance(double x, double y) {
    return x * x + y * y;
}

KERNEL tiny_calls(long repeats, int n) {
    for (long r = 0; r < repeats; r++)
        for (int i = 0; i < n; i++)
            a[i] = distance(b[i], c[i] + r);
}

int main(int argc, char **argv) {
    struct {
        const char *name;
        void (*run)(long, int);
        int size;
    } kernels[] = {
        {"triad", triad, LARGE},       {"product", product, SIDE - 6}, {"stencil", stencil, SIDE},
        {"sparse", sparse, 1 << 16},   {"branches", branches, 1 << 16}, {"math_calls", math_calls, SMALL},
        {"tiny_calls", tiny_calls, SMALL},
    };
    unsigned random = 1;
    for (int i = 0; i < LARGE; i++) {
        a[i] = b[i] = c[i] = 1 + i % 7;
        index_of[i] = (random = random * 1664525 + 1013904223) >> 16;
    }
    for (int row = 1; row <= 1 << 16; row++)
        row_start[row] = row_start[row - 1] + 3 + row % 9;
    for (unsigned k = 0; k < sizeof kernels / sizeof *kernels; k++)
        if (!strcmp(kernels[k].name, argv[1])) {
            clock_t start = clock();
            kernels[k].run(atol(argv[2]), kernels[k].size);
            printf("%g\n", (double)(clock() - start) / CLOCKS_PER_SEC);
        }
}
