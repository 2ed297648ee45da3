// Loops whose machine code is easily misread.
#include <cstdio>
#include <cstdlib>
#include <numeric>
#define KERNEL extern "C" __attribute__((noinline))

double A[100][100], x[100];
struct Pair {
    double a, b;
} p[100], v[100];
inline Pair operator+(Pair l, Pair r) { return {l.a + r.a, l.b + r.b}; }
inline Pair operator*(Pair l, double s) { return {l.a * s, l.b * s}; }

KERNEL void perfect(int n) {
#pragma omp parallel for
    for (int i = 0; i < n; i++) // parallel_rows
        for (int j = 0; j < n; j++) // parallel_columns
            A[i][j] = A[i][j] * 0.5 + x[j];
}

KERNEL double sum(int n) {
    double s = 0;
    for (int i = 0; i < n; i++) // sum
        s += x[i];
    return s;
}

KERNEL void advance(int n) {
    for (int i = 0; i < n; i++) // operators
        p[i] = p[i] + v[i] * 0.1;
}

int main(int, char **argv) {
    int n = atoi(argv[1]);
    perfect(n);
    advance(n);
    printf("%a\n", sum(n));
}
