#include <stdio.h>

/* Leaves the comparison of its arguments in the flags. */
__attribute__((naked, used)) void t_compare(void) { __asm__("mov %rdi, %rax; nop; nop; cmp %rsi, %rax; ret"); }
/* Adds the carry that its caller left. */
__attribute__((naked, used)) void t_add_carry(void) { __asm__("mov %rdi, %rax; nop; nop; adc $0, %rax; ret"); }

int main(void) {
    for (long i = 0; i < 2; i++) {
        char less;
        long sum;
        __asm__ volatile("call t_compare; setl %0" : "=d"(less) : "D"(i), "S"(1L) : "rax", "cc");
        __asm__ volatile("bt $0, %%rsi; call t_add_carry" : "=a"(sum) : "D"(10L), "S"(i) : "cc");
        printf("%d %ld\n", less, sum);
    }
}
