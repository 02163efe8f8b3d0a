/* Two transfers lock the same two mutexes in opposite orders, and four more threads sit idle. */
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

static pthread_mutex_t checking = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t savings = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t both_hold_one;

void transfer(const char *why, pthread_mutex_t *from, pthread_mutex_t *to, int amount) {
    pthread_mutex_lock(from);
    pthread_barrier_wait(&both_hold_one);
    pthread_mutex_lock(to);
    printf("%s: %d\n", why, amount);
}

void *save(void *unused) {
    transfer("save", &checking, &savings, 100);
    return unused;
}

void *idle(void *number) {
    for (;;)
        pause();
}

int main(void) {
    pthread_t thread;
    pthread_barrier_init(&both_hold_one, NULL, 2);
    pthread_create(&thread, NULL, save, NULL);
    for (long number = 1; number <= 4; number++)
        pthread_create(&thread, NULL, idle, (void *)number);
    transfer("spend", &savings, &checking, 30);
    return 0;
}
