/* stops signal|thread|fork COUNT: does one thing that stops a traced thread, COUNT times, and prints
 * the microseconds that each took.
 * stops timer HZ: makes calls for a second under a timer, and prints how many millions it made. */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static volatile sig_atomic_t over;
static double deadline;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

__attribute__((noipa)) void *work(void *nothing) { return nothing; }

static void on_signal(int number) {
    work(NULL);
    if (number == SIGALRM && now() > deadline) {
        setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
        over = 1;
    }
}

static void once(const char *what) {
    pthread_t thread;
    if (!strcmp(what, "signal")) raise(SIGUSR2);
    else if (!strcmp(what, "thread")) pthread_create(&thread, NULL, work, NULL), pthread_join(thread, NULL);
    else if (fork() == 0) _exit(work(NULL) != NULL);
    else wait(NULL);
}

int main(int argc, char **argv) {
    long count = atol(argv[2]), calls = 0;
    double start = now();
    signal(SIGUSR2, on_signal);
    signal(SIGALRM, on_signal);
    if (strcmp(argv[1], "timer")) {
        for (long i = 0; i < count; i++) once(argv[1]);
        return printf("%.1f\n", (now() - start) * 1e6 / count) < 0;
    }
    deadline = start + 1;
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000000 / count}, {0, 1000000 / count}}, NULL);
    for (; !over; calls++) work(NULL);
    return printf("%.2f\n", calls / 1e6) < 0;
}
