/* At exit, prints the counters that count-calls.awk added. */
#include <stdio.h>

extern struct count { long calls; const char *name; } __start_counts[], __stop_counts[];

__attribute__((destructor)) static void print_counts(void) {
    for (struct count *it = __start_counts; it < __stop_counts; it++)
        if (it->calls) fprintf(stderr, "%s %ld\n", it->name, it->calls);
}
