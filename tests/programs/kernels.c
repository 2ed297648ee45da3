/* Kernels whose counts follow from their source. The size comes from the command line. */
#include <stdio.h>
#include <stdlib.h>
#define KERNEL __attribute__((noinline))

KERNEL void triad(int n, double *restrict a, const double *restrict b, const double *restrict c, double s) {
    for (int i = 0; i < n; i++) /* triad */
        a[i] = b[i] + s * c[i];
}

KERNEL void scale_floats(int n, float *restrict x, float s) {
    for (int i = 0; i < n; i++) /* scale_floats */
        x[i] *= s;
}

KERNEL void product(int n, double *restrict c, const double *restrict a, const double *restrict b) {
    for (int i = 0; i < n; i++) { /* rows */
        for (int j = 0; j < n; j++) { /* columns */
            double sum = 0;
            for (int k = 0; k < n; k++) /* dot */
                sum += a[i * n + k] * b[k * n + j];
            c[i * n + j] = sum;
        }
    }
}

KERNEL void triangle(int n, double *restrict a, const double *restrict b) {
    for (int i = 1; i <= n; i++) /* triangle_rows */
        for (int j = 0; j < i; j++) /* triangle_columns */
            a[(i - 1) * n + j] /= b[j];
}

KERNEL long double extended(int n) {
    long double x = 1;
    int i = n;
    while (i > -5) { /* countdown */
        x = x * 0.5L + 1;
        i--;
    }
    return x;
}

static inline double cube(double x) {
    return x * x * x;
}

KERNEL void cubes(int n, double *a) {
    for (int i = 0; i < n; i++) /* cubes */
        a[i] = cube(a[i]);
}

int main(int argc, char **argv) {
    int n = atoi(argv[1]);
    double *a = calloc(n * n, sizeof *a), *b = malloc(n * n * sizeof *b), *c = malloc(n * n * sizeof *c);
    float *x = calloc(n * n, sizeof *x);
    for (int i = 0; i < n * n; i++)
        b[i] = c[i] = x[i] = i % 7 + 1;
    for (int repeat = 0; repeat < n; repeat++) /* repeat */
        triad(n * n, a, b, c, argc);
    scale_floats(n * n, x, argc);
    product(n, a, b, c);
    triangle(n, a, b);
    cubes(n, a);
    printf("%a %a %a %La\n", a[0], a[n * n - 1], x[n], extended(n));
    return 0;
}
