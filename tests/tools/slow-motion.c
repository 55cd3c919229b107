/* The library that `slow-motion` preloads. Times are in nanoseconds. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <time.h>

#define SECOND 1000000000L
/* In the program's own time: */
#define SHORTEST_SLEEP 10000 /* smaller debts are carried */
#define LONGEST_CREDIT 50000 /* a thread that woke late catches up, but an idle one saves nothing */

#define REAL(name)                                           \
    static long (*real)(long, long, long, long, long, long); \
    if (!real) real = dlsym(RTLD_NEXT, #name)
#define FUNCTION(name) \
    long slow_##name(long, long, long, long, long, long) __asm__(#name); \
    long slow_##name(long a, long b, long c, long d, long e, long f)

static long factor = 1, message;
static int has_begun;
static __thread long last_used, last_wall, debt;

__attribute__((constructor)) static void start(void) {
    factor = atol(getenv("SLOW_FACTOR"));
    message = 1000 * atol(getenv("SLOW_MESSAGE_US"));
    prctl(PR_SET_TIMERSLACK, 1);
}

static long nanoseconds(struct timespec t) { return t.tv_sec * SECOND + t.tv_nsec; }
static struct timespec as_timespec(long t) { return (struct timespec){t / SECOND, t % SECOND}; }

static long now(clockid_t clock) {
    REAL(clock_gettime);
    struct timespec t;
    real(clock, (long)&t, 0, 0, 0, 0);
    return nanoseconds(t);
}

static void sleep_until(long wall) {
    REAL(clock_nanosleep);
    struct timespec t = as_timespec(wall);
    while ((int)real(CLOCK_MONOTONIC, TIMER_ABSTIME, (long)&t, 0, 0, 0) == EINTR) {}
}

/* Sleeps off the processor time used since the last call. A wait for the core counts as sleep. */
static void pace(long extra) {
    if (!has_begun) return;
    int error = errno;
    long used = now(CLOCK_THREAD_CPUTIME_ID), wall = now(CLOCK_MONOTONIC);
    if (last_used) debt += factor * (used - last_used + extra) - (wall - last_wall);
    if (debt < -factor * LONGEST_CREDIT) debt = -factor * LONGEST_CREDIT;
    if (debt > factor * SHORTEST_SLEEP) {
        sleep_until(wall + debt);
        used = now(CLOCK_THREAD_CPUTIME_ID); /* the sleep's own cost is not the program's */
    }
    last_used = used, last_wall = wall, errno = error;
}

/* A thread that has waited has no lost time to make up. */
static void after_waiting(void) { last_used = debt = 0; }

int clock_gettime(clockid_t clock, struct timespec *t) {
    REAL(clock_gettime);
    if (clock != CLOCK_MONOTONIC) return real(clock, (long)t, 0, 0, 0, 0);
    pace(0);
    *t = as_timespec(now(clock) / factor);
    return 0;
}

int clock_nanosleep(clockid_t clock, int flags, const struct timespec *t, struct timespec *left) {
    pace(0);
    sleep_until(factor * nanoseconds(*t) + (flags & TIMER_ABSTIME ? 0 : now(CLOCK_MONOTONIC)));
    after_waiting();
    return 0;
}

FUNCTION(usleep) {
    struct timespec t = as_timespec(1000L * (unsigned)a);
    return clock_nanosleep(CLOCK_MONOTONIC, 0, &t, 0);
}

FUNCTION(sched_yield) {
    pace(0);
    debt += debt < 0 ? -debt : 0; /* it is waiting */
    return 0;
}

/* Python's locks wait until a time of the monotonic clock, which is far below any date. */
#define WITH_DEADLINE(name)                                                       \
    FUNCTION(name) {                                                              \
        REAL(name);                                                               \
        struct timespec t = *(struct timespec *)c;                                \
        if (t.tv_sec < 100000000) t = as_timespec(factor * nanoseconds(t));       \
        pace(0);                                                                  \
        long result = real(a, b, (long)&t, 0, 0, 0);                              \
        after_waiting();                                                          \
        return result;                                                            \
    }
WITH_DEADLINE(sem_clockwait)
WITH_DEADLINE(pthread_cond_timedwait)

/* `timeout` is the argument that holds milliseconds. */
#define POLLING(name, timeout)                   \
    FUNCTION(name) {                             \
        REAL(name);                              \
        if ((int)timeout > 0) timeout *= factor; \
        pace(0);                                 \
        long result = real(a, b, c, d, e, f);    \
        if ((int)timeout) after_waiting();       \
        return result;                           \
    }
POLLING(poll, c)
POLLING(epoll_wait, d)

/* A message leaves once the work before it has been paid for. */
#define SENDING(name)                  \
    FUNCTION(name) {                   \
        REAL(name);                    \
        has_begun = 1;                 \
        pace(message);                 \
        return real(a, b, c, d, e, f); \
    }
SENDING(writev)
SENDING(sendmsg)
