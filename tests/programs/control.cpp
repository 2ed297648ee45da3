// Control flow that leaves functions by other ways than returning. Each mode does a known number of FLOP.
#include <csetjmp>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>
#define KERNEL extern "C" __attribute__((noinline))

volatile double sink = 1;
volatile int cleanups;
struct Guard {
    ~Guard() { cleanups = cleanups + 1; }
};

KERNEL void thrower(int i) {
    Guard guard;
    sink = sink + 1;
    if (i % 3 == 0)
        throw std::runtime_error("third");
    sink = sink * 0.5;
}

KERNEL int catcher(int n) {
    int caught = 0;
    for (int i = 0; i < n; i++) { // catching
        try {
            thrower(i);
        } catch (const std::exception &) {
            caught++;
        }
    }
    return caught;
}

jmp_buf place;
KERNEL void jumper(int depth) {
    for (int i = 0;; i++) { // jumping
        sink = sink + 1;
        if (i == depth)
            longjmp(place, 1);
    }
}

KERNEL void lander(int n) {
    for (volatile int i = 0; i < n; i = i + 1) // landing
        if (!setjmp(place))
            jumper(4);
}

KERNEL double tree(int depth);
double (*volatile recurse)(int) = tree;
KERNEL double tree(int depth) {
    return depth ? recurse(depth - 1) + recurse(depth - 1) : sink;
}

KERNEL void machine(int n) {
    for (int i = 0; i < n; i++) { // switching
        switch (i & 7) {
        case 0: sink = sink + 1; break;
        case 1: sink = sink * 0.5; break;
        case 2: sink = sink - 3; [[fallthrough]];
        case 3: sink = sink / 3; break;
        case 4: cleanups = 0; break;
        case 5: sink = sink * sink + 1; break;
        case 6: cleanups = 7; break;
        default: sink = 2;
        }
    }
}

struct Shape {
    virtual double area() const = 0;
};
struct Square : Shape {
    double area() const override { return sink * sink; }
};
struct Triangle : Shape {
    double area() const override { return sink * sink * sink; }
};
Square square;
Triangle triangle;
Shape *volatile shapes[] = {&square, &triangle, &triangle, &triangle};

KERNEL void areas(int n) {
    for (int i = 0; i < n; i++)
        volatile double area = shapes[i & 3]->area();
}

int main(int, char **argv) {
    int n = atoi(argv[1]);
    int caught = catcher(n);
    printf("%d %d\n", caught, cleanups);
    lander(n);
    machine(n);
    areas(n);
    printf("%a %a\n", sink, tree(10));
}
