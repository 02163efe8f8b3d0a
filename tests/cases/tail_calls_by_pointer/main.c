#include <stdio.h>
#include <stdlib.h>
#include "t.h"
UNTRACED int twice(int x) { BARRIER(); return x * 2; }
UNTRACED int negate(int x) { BARRIER(); return -x; }
UNTRACED int onward(int x) { return twice(x + 1); }
UNTRACED const char *greeting(void) { BARRIER(); return "hello"; }
UNTRACED double half(double x) { BARRIER(); return x / 2; }
int (*const table[])(int) = {twice, negate, onward};
int (*hook)(int);
struct ops { long unused; double (*scale)(double); };
T int t_register(int (*fn)(int), int x) { return fn(x); }
T int t_table(int which, int x) { return table[which](x); }
T int t_variable(int x) { return hook(x); }
T const char *t_string(const char *(*fn)(void)) { return fn(); }
T double t_member(const struct ops *ops, double x) { return ops->scale(x); }
T int t_library(int (*parse)(const char *), const char *s) { return parse(s); }
T int t_switch_or_call(int op, int x) {
    switch (op) {
    case 0: return x + 1;
    case 1: return x * x;
    case 2: return hook(x);
    case 3: return x ^ 5;
    case 4: return negate(x);
    case 5: return x << 3;
    default: return 0;
    }
}
int main(void) {
    struct ops ops = {0, half};
    hook = negate;
    printf("%d\n", t_register(twice, 4));
    for (int which = 0; which < 3; which++) printf("%d\n", t_table(which, 5));
    printf("%d\n", t_variable(6));
    printf("%s\n", t_string(greeting));
    printf("%g\n", t_member(&ops, 5));
    printf("%d\n", t_library(atoi, "77"));
    for (int op = 1; op < 5; op++) printf("%d\n", t_switch_or_call(op, 7));
    return 0;
}
