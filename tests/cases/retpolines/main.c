#include <stdio.h>
#include "t.h"

T int t_double(int n) { return 2 * n; }
UNTRACED int triple(int n) { return 3 * n; }
T int t_calls(int (*f)(int), int n) { return f(n) + 1; }
T int t_jumps(int (*f)(int), int n) { return f(n + 1); }

T int t_run(const char *op) {
    static const int distance[] = {&&add - &&add, &&end - &&add};
    int n = 0;
    goto *(&&add + distance[(int)*op++]);
add:
    n++;
    goto *(&&add + distance[(int)*op++]);
end:
    return n;
}

int main(void) {
    int (*volatile traced)(int) = t_double, (*volatile untraced)(int) = triple;
    printf("%d\n", t_calls(traced, 1));
    printf("%d\n", t_jumps(traced, 2));
    printf("%d\n", t_jumps(untraced, 3));
    printf("%d\n", t_run("\0\0\1"));
}
