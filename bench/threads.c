/* threads THREADS N: computes fib(N) on each of THREADS threads, all alive at once.
 * Build: -g -O2 -fno-optimize-sibling-calls. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

static pthread_barrier_t together;
static int argument;

__attribute__((noipa)) long fib(int n) { return n < 2 ? n : fib(n - 1) + fib(n - 2); }

static void *work(void *unused) {
    pthread_barrier_wait(&together);
    long result = fib(argument);
    pthread_barrier_wait(&together);
    return (void *)result;
}

int main(int argc, char **argv) {
    int count = atoi(argv[1]);
    argument = atoi(argv[2]);
    pthread_t threads[count];
    pthread_barrier_init(&together, NULL, count);
    for (int i = 0; i < count; i++) pthread_create(&threads[i], NULL, work, NULL);
    void *result = NULL;
    for (int i = 0; i < count; i++) pthread_join(threads[i], &result);
    printf("%ld\n", (long)result);
}
