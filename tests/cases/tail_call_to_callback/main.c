#include <stdio.h>
#include "t.h"
int t_apply(int (*fn)(int), int x), forward(int (*fn)(int), int x);
UNTRACED int square(int x) { BARRIER(); return x * x; }
T int t_outer(int x) { return forward(square, x); }
int main(void) {
    printf("%d\n", t_apply(square, 2));
    printf("%d\n", t_outer(2));
    return 0;
}
