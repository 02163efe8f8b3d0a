#include <stdio.h>
#include <unistd.h>
int t_falls(int), t_fallen_into(int), t_joins(int), untraced(int), t_looks_up(int), reads_carry(int), t_system_call(void);
int main(void) {
    printf("%d\n", t_falls(1));
    printf("%d\n", t_fallen_into(1));
    printf("%d\n", t_joins(1));
    printf("%d\n", untraced(1));
    printf("%d\n", t_looks_up(5));
    printf("%d\n", t_looks_up(7));
    printf("%d\n", reads_carry(4));
    printf("%d\n", reads_carry(6));
    printf("%d\n", t_system_call() == getpid());
    return 0;
}
