#include <stdio.h>
#include "t.h"
T void t_first(void) { BARRIER(); }
T void t_second(void) { BARRIER(); }
T int t_zero(int x) { BARRIER(); return 0; }
T int t_same(int x) { BARRIER(); return x; }
T int t_next(int x) { BARRIER(); return x + 1; }
T void t_third(void) { BARRIER(); }
T int t_double(int x) { BARRIER(); return x + x; }
T int t_triple(int x) { BARRIER(); return x * 3; }
T int t_hop(int x) { return t_next(x); }
T int t_load(const int *p) { BARRIER(); return *p; }
T void t_last(void) { BARRIER(); }
void (*volatile const actions[])(void) = {t_first, t_second, t_third, t_last};
int (*volatile const maps[])(int) = {t_zero, t_same, t_next, t_double, t_triple, t_hop};
int (*volatile const load)(const int *) = t_load;
int main(void) {
    int sum = 0;
    for (int i = 0; i < 4; i++) actions[i]();
    for (int i = 0; i < 6; i++) sum += maps[i](7);
    printf("%d\n", load(&sum));
    return 0;
}
