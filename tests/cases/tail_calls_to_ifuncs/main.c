#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include "t.h"
volatile int prefer_slow;
static int slow(int x) { return x * 3; }
static int fast(int x) { return x * 5; }
__attribute__((used)) static int (*choose(void))(int) { return prefer_slow ? slow : fast; }
int chosen(int x) __attribute__((ifunc("choose")));
T char *t_find(const char *s, int c) { return strchr(s, c); }
T size_t t_length(const char *s) { return strlen(s); }
T char *t_copy(char *to, const char *from, size_t n) { return memcpy(to, from, n); }
T int t_same(const char *a, const char *b) { return strcmp(a, b); }
T double t_floor(double x) { return floor(x); }
T int t_now(struct timeval *now) { return gettimeofday(now, NULL); }
T ldiv_t t_divide(long a, long b) { return ldiv(a, b); }
T int t_own(int x) { return chosen(x); }
int main(void) {
    char buffer[8] = "";
    struct timeval now;
    printf("%s\n", t_find("key=value", '='));
    printf("%d\n", t_find("key", '=') == NULL);
    printf("%zu\n", t_length("a string that is longer than one vector register is wide"));
    printf("%s\n", t_copy(buffer, "copied", 7));
    printf("%d\n", t_same("same", "same"));
    printf("%g\n", t_floor(2.75));
    printf("%d\n", t_now(&now));
    printf("%ld\n", t_divide(17, 5).rem);
    printf("%d\n", t_own(4));
    return 0;
}
