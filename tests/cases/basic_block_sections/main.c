#include <stdio.h>
#include "t.h"

volatile int sink;

T int t_pick(int n) {
    switch (n) {
    case 0: return sink + 3;
    case 1: sink = 0; return 9;
    case 2: return sink * 5;
    case 3: sink = 0; /* falls through */
    case 4: return sink - 1;
    default: return 0;
    }
}

T int t_total(int n) {
    int total = 0;
    for (int i = 0; i < n; i++) {
        if (sink) sink = i;
        total += t_pick(i);
    }
    return total;
}

int main(int argc, char **argv) { printf("%d\n", t_total(argc + 3)); }
