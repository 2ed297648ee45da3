"""Random loop programs in C, with a twin that counts its own loops and FLOP.

No statement repeats or has a constant part, so an optimizer can remove none of the arithmetic.
"""

import random

HEAD = """\
#include <stdio.h>
#include <stdlib.h>
#ifdef TWIN
long entries[1000], iterations[1000], flop;
#define ENTER(runs) entries[__LINE__ + 1] += runs;
#define ITERATE iterations[__LINE__]++;
#define FLOP(n) flop += n;
#else
#define ENTER(runs)
#define ITERATE
#define FLOP(n)
#endif
enum { SIZE = 40000 };
double a[SIZE], b[SIZE], c[SIZE], d[SIZE];
float e[SIZE], f[SIZE];
int p[SIZE], q[SIZE];
__attribute__((noinline)) void touch(int i) { q[i] ^= i; }
"""
TAIL = """\
int main(int argc, char **argv) {
    for (int i = 0; i < SIZE; i++)
        a[i] = b[i] = c[i] = d[i] = e[i] = f[i] = p[i] = q[i] = 1 + i * 7 % 11;
    work(atoi(argv[1]), atoi(argv[2]), atoi(argv[3]));
    unsigned long hash = 0;
    for (int i = 0; i < SIZE; i++)
        hash = hash * 31 + *(long *)&a[i] + *(long *)&c[i] + *(int *)&e[i] + p[i] + q[i];
    printf("%lx\\n", hash);
#ifdef TWIN
    fprintf(stderr, "%ld", flop);
    for (int line = 0; line < 1000; line++)
        if (iterations[line])
            fprintf(stderr, " %d,%ld,%ld", line, entries[line], iterations[line]);
#endif
}
"""
STATEMENTS = [
    ("a[@] = a[@] * 0.75 + b[@];", 2),
    ("c[@] = c[@] + d[@ + 1];", 1),
    ("e[@] = e[@] / f[@];", 1),
    ("p[@] += q[@] * 3;", 0),
    ("d[2 * (@)] *= 1.25;", 1),
    ("b[p[@] & 1023] += 1.5;", 1),
    ("touch(@);", 0),
]
LOOPS = [
    ("for (int # = 0; # < $; #++) {", "}"),
    ("for (int # = 0; # < $; #++) {", "}"),
    ("for (long # = $; # > 0; #--) {", "}"),
    ("for (unsigned # = 1; # <= $; # += 2) {", "}"),
    ("while (# < $) {", "#++; }"),
    ("do {", "} while (++# < $);"),
]


def random_program(seed):
    """The source, and the program's arguments."""
    chance = random.Random(seed)
    lines = ["__attribute__((noinline)) void work(int l, int m, int n) {"]
    names = (f"i{number}" for number in range(99))

    def loop(outer):
        name = next(names)
        bound = chance.choice(["l", "m", "n", "n", "64", "37", *(f"{other} + 1" for other in outer)])
        opening, closing = (text.replace("#", name).replace("$", bound) for text in chance.choice(LOOPS))
        lines.append(f"ENTER(1) {'' if opening.startswith('for') else f'int {name} = 0;'}")
        lines.append(f"{opening} ITERATE")
        index = " + ".join([*(f"{7 * (depth + 1)} * {other}" for depth, other in enumerate(outer)), name])
        nests = len(outer) < 2 and chance.random() < 0.5
        for text, flop in chance.sample(STATEMENTS, chance.randint(0 if nests else 1, 2)):
            statement = f"{text.replace('@', index)} FLOP({flop})"
            lines.append(f"if (q[{index}] & 2) {{ {statement} }}" if chance.random() < 0.15 else statement)
        for _ in range(chance.randint(1, 2) if nests else 0):
            loop([*outer, name])
        if chance.random() < 0.1:
            lines.append(f"if (p[{name}] == 5) break;")
        lines.append(closing)

    for _ in range(3):
        loop([])
    arguments = [str(chance.randint(low, high)) for low, high in ((1, 6), (7, 30), (31, 70))]
    return HEAD + "\n".join(lines) + "\n}\n" + TAIL, arguments
