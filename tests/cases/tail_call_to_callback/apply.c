#include "t.h"
T int t_apply(int (*fn)(int), int x) { return fn(x + 1); }
UNTRACED int forward(int (*fn)(int), int x) { return t_apply(fn, x * 2); }
