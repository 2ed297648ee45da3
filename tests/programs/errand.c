/* Does 2,000,000 floating-point operations in work(), then obeys its arguments in turn. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

__attribute__((noipa)) double work(long n, double x) {
    for (long i = 0; i < n; i++)
        x = x * 0.999 + 1.5;
    return x;
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IONBF, 0);
    work(1000000, argc);
    for (int i = 1; i + 1 < argc; i += 2) {
        const char *verb = argv[i], *object = argv[i + 1];
        if (!strcmp(verb, "say")) printf("%s\n", object);
        if (!strcmp(verb, "complain")) fprintf(stderr, "%s\n", object);
        if (!strcmp(verb, "getenv")) printf("%s\n", getenv(object) ? getenv(object) : "unset");
        if (!strcmp(verb, "create")) fclose(fopen(object, "w"));
        if (!strcmp(verb, "remove")) remove(object);
        if (!strcmp(verb, "sleep")) sleep(atoi(object));
        if (!strcmp(verb, "raise")) raise(atoi(object));
        if (!strcmp(verb, "exit")) return atoi(object);
        if (!strcmp(verb, "copy"))
            for (int c; (c = getchar()) != EOF;) putchar(c);
    }
    return 0;
}
