#include <complex.h>
#include <stdio.h>
#include "t.h"
typedef float v4f __attribute__((vector_size(16)));
typedef int v2i __attribute__((vector_size(8)));
union number { int i; float f; };
struct __attribute__((packed)) packed { char tag; long n; };
struct __attribute__((aligned(32))) aligned { long n; };
struct empty {};
struct grid { short cells[2][2]; char name[6]; };
struct named { const char *name; int id; };
struct big { const char *first, *second; struct named inner; };
struct anonymous { int kind; union { int count; unsigned mask; }; };
struct extended { long double x; };
struct pair { long lo, hi; };

T float complex t_cfloat(float complex z, int n) { return z * n; }
T double complex t_cdouble(double complex z, double k) { return z * k; }
T long double complex t_clong(long double complex z, int n) { return z * n; }
T v4f t_vector(v4f v, v2i w) { return v * (float)(w[0] + w[1]); }
T __float128 t_quad(__float128 q, double d) { return q + d; }
T _Float16 t_half(_Float16 h, int n) { return n ? h : -h; }
T union number t_union(union number u, int n) { u.i += n; return u; }
T struct packed t_packed(int before, struct packed p, int after) { p.n += before + after + p.tag; return p; }
T long t_aligned(long double x, struct aligned a, int after) { return x + a.n + after; }
T int t_empty(int before, struct empty e, int after) { (void)e; return before - after; }
T struct grid t_grid(struct grid g) { g.cells[1][1] += g.cells[0][0]; g.name[3] = 0; return g; }
T struct named t_named(struct named n) { n.name++; n.id++; return n; }
T struct big t_big(struct big b) { b.first = b.second; return b; }
T int t_anonymous(struct anonymous a) { return a.kind + a.count; }
T struct extended t_extended(struct extended e, int n) { e.x *= n; return e; }
T long t_spill(int a, int b, int c, int d, int e, struct pair p, int f) { return a + b + c + d + e + p.lo + p.hi + f; }
T long t_spill128(int a, int b, int c, int d, int e, __int128 w) { return a + b + c + d + e + (long)(w >> 64); }
T double t_old_style(c, f, n) char c; float f; int n; { return c + f + n; }
T __attribute__((ms_abi)) long t_microsoft(int a, double x, long b, int c, int d) { return a + x + b + c + d; }

int main(void) {
    printf("%g\n", cimagf(t_cfloat(1.5f + 2.5f * I, 2)));
    printf("%g\n", cimag(t_cdouble(1.5 - 2.5 * I, 4)));
    printf("%Lg\n", cimagl(t_clong(0.5L + 0.25L * I, 3)));
    printf("%g\n", t_vector((v4f){1, 2, 3, 4.5f}, (v2i){3, -1})[3]);
    printf("%g\n", (double)t_quad(1.25, 0.5));
    printf("%g\n", (double)t_half(-1.5, 0));
    printf("%g\n", t_union((union number){.f = 1.0f}, 1 << 23).f);
    printf("%ld\n", t_packed(1, (struct packed){'a', 1000}, 2).n);
    printf("%ld\n", t_aligned(2.0L, (struct aligned){40}, 3));
    printf("%d\n", t_empty(9, (struct empty){}, 4));
    puts(t_grid((struct grid){{{1, 2}, {3, -4}}, "board"}).name);
    puts(t_named((struct named){"alpha", 7}).name);
    puts(t_big((struct big){"one", "two", {"three", 3}}).first);
    printf("%d\n", t_anonymous((struct anonymous){1, {-2}}));
    printf("%Lg\n", t_extended((struct extended){0.1L}, 2).x);
    printf("%ld\n", t_spill(1, 2, 3, 4, 5, (struct pair){60, 70}, 8));
    printf("%ld\n", t_spill128(1, 2, 3, 4, 5, (__int128)6 << 64));
    printf("%g\n", t_old_style('a', 0.5f, 2));
    printf("%ld\n", t_microsoft(1, 2.5, 3, 4, 5));
    return 0;
}
