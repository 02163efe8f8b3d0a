#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include "t.h"
static sigjmp_buf env;
static char below[65536];
volatile int jumps;
T int t_handle(int jump) { if (jump) siglongjmp(env, 1); return 5; }
static void handler(int sig) { (void)sig; t_handle(jumps); BARRIER(); }
T int t_raise(int n) { raise(SIGUSR1); return n + 1; }
T int t_guard(int jump) {
    jumps = jump;
    if (sigsetjmp(env, 1)) return -1;
    return t_raise(jump) * 2;
}
T int t_run(char *stack) {
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof below}, NULL);
    int returned = t_guard(0);
    return returned + t_guard(1);
}
int main(void) {
    char above[sizeof below];
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_ONSTACK}, NULL);
    printf("%d\n", t_run(below));
    printf("%d\n", t_run(above));
    return 0;
}
