#include <stdio.h>
#include "t.h"
#define TEN(DO, n) DO(n##0) DO(n##1) DO(n##2) DO(n##3) DO(n##4) DO(n##5) DO(n##6) DO(n##7) DO(n##8) DO(n##9)
#define FIFTY(DO, n) TEN(DO, n##0) TEN(DO, n##1) TEN(DO, n##2) TEN(DO, n##3) TEN(DO, n##4)
#define DEFINE(n) UNTRACED int filler##n(int x) { BARRIER(); return x + 1; }
#define CALL(n) sum = filler##n(sum);
FIFTY(DEFINE, 1)
T void t_empty(void) { BARRIER(); }
T int t_load(const int *p) { BARRIER(); return *p; }
T int t_same(int x) { BARRIER(); return x; }
T int t_hop(int x) { return t_same(x); }
FIFTY(DEFINE, 2)
int main(void) {
    int sum = 0;
    FIFTY(CALL, 1)
    t_empty();
    sum += t_load(&sum);
    sum += t_hop(sum);
    FIFTY(CALL, 2)
    printf("%d\n", t_same(sum));
    return 0;
}
