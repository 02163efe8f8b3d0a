#include <stdio.h>
#include <ucontext.h>
#include "t.h"
static ucontext_t home, co[2];
static int sum;
T int t_pass(int id, int turn) { swapcontext(&co[id], &co[!id]); return 10 * id + turn; }
static void body(int id) { for (int turn = 0; turn < 2; turn++) { int got = t_pass(id, turn); sum += got; } }
T int t_start(int id) { swapcontext(&home, &co[id]); return sum; }
int main(void) {
    char stacks[2][16384];
    for (int id = 0; id < 2; id++) {
        getcontext(&co[id]);
        co[id].uc_stack = (stack_t){.ss_sp = stacks[id], .ss_size = sizeof stacks[id]};
        co[id].uc_link = &home;
        makecontext(&co[id], (void (*)(void))body, 1, id);
    }
    printf("%d\n", t_start(1));
    return 0;
}
