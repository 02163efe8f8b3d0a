#include <stdio.h>

/* The count is the fourth argument, which is passed in rcx. */
long t_if_zero(long, long, long, long count), t_sum(long total, long, long, long count);

int main(void) {
    long zero = t_if_zero(0, 0, 0, 0);
    long other = t_if_zero(0, 0, 0, 5);
    printf("%ld %ld %ld\n", zero, other, t_sum(0, 0, 0, 4));
}
