#include <stdio.h>
#include "t.h"
static void *env[5];
volatile int really = 1;
T int t_dive(int n) {
    volatile char large[8192];
    large[0] = 1;
    if (n == 0) { if (really) __builtin_longjmp(env, 1); return 0; }
    return t_dive(n - 1) + large[0];
}
T int t_note(int x) { BARRIER(); return x + 1; }
T int t_guard(int calls) {
    if (__builtin_setjmp(env)) return calls ? t_note(calls) * 2 : -1;
    return t_dive(1) + 1000;
}
int main(void) {
    printf("%d\n", t_guard(1));
    printf("%d\n", t_guard(0));
    return 0;
}
