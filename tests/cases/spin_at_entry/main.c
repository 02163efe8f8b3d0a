#include <signal.h>
#include <stdio.h>
#include <sys/time.h>
#include "t.h"
volatile sig_atomic_t ticks;
static void tick(int signal) { ticks++; }
T void t_wait_for_global(void) { while (ticks < 30) {} }
T int t_wait_for(volatile sig_atomic_t *count, int goal) { while (*count < goal) {} return goal; }
int main(void) {
    signal(SIGALRM, tick);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);
    t_wait_for_global();
    printf("%d\n", t_wait_for(&ticks, 60));
    return 0;
}
