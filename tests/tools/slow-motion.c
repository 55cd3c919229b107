/* The library that `slow-motion` preloads. Times are in nanoseconds. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <time.h>

#define SECOND 1000000000L
/* In the program's own time: */
#define SHORTEST_SLEEP 10000 /* smaller debts are carried */
#define LONGEST_LEAD 20000000 /* between sockets a thread may run ahead, since sleeps disturb others */
#define LONGEST_CREDIT 50000 /* a thread that woke late catches up, but an idle one saves nothing */
#define LONGEST_SPIN 4000   /* the most work between two polls of a thread that is only waiting */
#define SPINS 3
#define CLOCK_READS 3 /* in a row, which MPI's polling never makes */
#define SPIN_TIMEOUT 200000

#define REAL(name)                                           \
    static long (*real)(long, long, long, long, long, long); \
    if (!real) real = dlsym(RTLD_NEXT, #name)
#define FUNCTION(name) \
    long slow_##name(long, long, long, long, long, long) __asm__(#name); \
    long slow_##name(long a, long b, long c, long d, long e, long f)

static long factor = 1, message;
static int has_begun;
static __thread long last_used, last_wall, debt, used_at_poll, empty_polls;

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

/* Adds the processor time used since the last call to the debt, and sleeps if that passes `limit`.
   A wait for the core counts as sleep. Returns the time at which the debt is paid. */
static long pace(long extra, long limit) {
    long wall = now(CLOCK_MONOTONIC);
    if (!has_begun) return wall;
    int error = errno;
    long used = now(CLOCK_THREAD_CPUTIME_ID);
    if (last_used) debt += factor * (used - last_used + extra) - (wall - last_wall);
    if (debt < -factor * LONGEST_CREDIT) debt = -factor * LONGEST_CREDIT;
    if (debt > factor * limit) {
        sleep_until(wall + debt);
        used = now(CLOCK_THREAD_CPUTIME_ID); /* the sleep's own cost is not the program's */
    }
    last_used = used, last_wall = wall, errno = error;
    return wall + debt;
}

/* A host that is communicating goes before those that compute, or it would wait for the core while
   its message is there. It counts as computing once it only reads the clock, as between kernels. */
static void set_priority(int is_communicating) {
    static __thread int clock_reads = CLOCK_READS;
    if (!has_begun) return;
    int was_ahead = clock_reads < CLOCK_READS, error = errno;
    clock_reads = is_communicating ? 0 : clock_reads + was_ahead;
    int is_ahead = clock_reads < CLOCK_READS;
    if (is_ahead == was_ahead) return;
    long used = now(CLOCK_THREAD_CPUTIME_ID);
    sched_setscheduler(0, is_ahead ? SCHED_FIFO : SCHED_OTHER, &(struct sched_param){is_ahead});
    if (last_used) last_used += now(CLOCK_THREAD_CPUTIME_ID) - used;
    errno = error;
}

/* A thread that has waited has no lost time to make up. */
static void after_waiting(void) { last_used = debt = 0; }

int clock_gettime(clockid_t clock, struct timespec *t) {
    REAL(clock_gettime);
    if (clock != CLOCK_MONOTONIC) return real(clock, (long)t, 0, 0, 0, 0);
    *t = as_timespec(pace(0, LONGEST_LEAD) / factor);
    set_priority(0);
    return 0;
}

int clock_nanosleep(clockid_t clock, int flags, const struct timespec *t, struct timespec *left) {
    pace(0, SHORTEST_SLEEP);
    sleep_until(factor * nanoseconds(*t) + (flags & TIMER_ABSTIME ? 0 : now(CLOCK_MONOTONIC)));
    after_waiting();
    return 0;
}

FUNCTION(usleep) {
    struct timespec t = as_timespec(1000L * (unsigned)a);
    return clock_nanosleep(CLOCK_MONOTONIC, 0, &t, 0);
}

FUNCTION(sched_yield) {
    pace(0, SHORTEST_SLEEP);
    if (debt < 0) debt = 0; /* it is waiting */
    return 0;
}

/* Python's locks wait until a time of the monotonic clock, which is far below any date. */
#define WITH_DEADLINE(name)                                                       \
    FUNCTION(name) {                                                              \
        REAL(name);                                                               \
        struct timespec t = *(struct timespec *)c;                                \
        if (t.tv_sec < 100000000) t = as_timespec(factor * nanoseconds(t));       \
        pace(0, SHORTEST_SLEEP);                                                                  \
        long result = real(a, b, (long)&t, 0, 0, 0);                              \
        after_waiting();                                                          \
        return result;                                                            \
    }
WITH_DEADLINE(sem_clockwait)
WITH_DEADLINE(pthread_cond_timedwait)

/* A thread that only polls would wake thousands of times a second, at the others' expense. So it
   blocks until a message comes. Returns its timeout, or null if it is not spinning. */
static const struct timespec *spin_timeout(void) {
    static __thread struct timespec timeout;
    set_priority(1);
    pace(0, SHORTEST_SLEEP);
    if (!has_begun || last_used - used_at_poll > LONGEST_SPIN) empty_polls = 0;
    timeout = as_timespec(factor * SPIN_TIMEOUT);
    return empty_polls >= SPINS ? &timeout : 0;
}

static int after_polling(int events, int has_waited) {
    int error = errno;
    empty_polls = events ? 0 : empty_polls + 1;
    used_at_poll = now(CLOCK_THREAD_CPUTIME_ID);
    if (has_waited) last_used = used_at_poll, last_wall = now(CLOCK_MONOTONIC), debt = 0;
    errno = error;
    return events;
}

static long slowed(int milliseconds) { return milliseconds > 0 ? factor * milliseconds : milliseconds; }

int poll(struct pollfd *files, nfds_t count, int milliseconds) {
    REAL(poll);
    const struct timespec *timeout = spin_timeout();
    if (timeout && !milliseconds) return after_polling(ppoll(files, count, timeout, 0), 1);
    return after_polling(real((long)files, count, slowed(milliseconds), 0, 0, 0), milliseconds);
}

int epoll_wait(int file, struct epoll_event *events, int count, int milliseconds) {
    REAL(epoll_wait);
    const struct timespec *timeout = spin_timeout();
    if (timeout && !milliseconds) return after_polling(epoll_pwait2(file, events, count, timeout, 0), 1);
    return after_polling(real(file, (long)events, count, slowed(milliseconds), 0, 0), milliseconds);
}

/* A message leaves once the work before it has been paid for. */
#define SENDING(name)                  \
    FUNCTION(name) {                   \
        REAL(name);                    \
        has_begun = 1;                 \
        set_priority(1);               \
        pace(message, SHORTEST_SLEEP);                 \
        return real(a, b, c, d, e, f); \
    }
SENDING(writev)
SENDING(sendmsg)
