// The threads that share out a job's tasks.
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "base/thread_pool.h"
#include "base/util.h"
#include "tests/support/harness.h"

enum {
    THREADS = 5,
    MOST_TASKS = 40,
};

// Only the pool orders the plain fields, so ThreadSanitizer sees it if the pool does not.
struct tally {
    uint32_t runs[MOST_TASKS];
    uint32_t runs_by_thread[THREADS];
    atomic_uint arrived;
    pid_t thread_ids[THREADS];
};

static void count_run(const void *job, uint32_t task, uint32_t thread)
{
    struct tally *tally = (struct tally *)job;
    ASSERT(task < MOST_TASKS && thread < THREADS);
    tally->runs[task]++;
    tally->runs_by_thread[thread]++;
}

static void every_task_runs_once(void **state)
{
    struct thread_pool *pool = NULL;
    assert_ok(thread_pool_open("kvf-compute", THREADS, &pool));
    for (uint32_t round = 0; round < 5000; round++) {
        struct tally tally = {0};
        uint32_t count = round % MOST_TASKS;
        thread_pool_run(pool, count_run, &tally, count);
        for (uint32_t task = 0; task < MOST_TASKS; task++) {
            assert_int_equal(tally.runs[task], task < count);
        }
    }
    thread_pool_close(pool);
}

// Ends only once every thread holds a task. The workers end last, so that the caller must sleep.
static void meet(const void *job, uint32_t task, uint32_t thread)
{
    struct tally *tally = (struct tally *)job;
    uint64_t deadline_ns = deadline_after_ms(PATIENCE_MS);
    tally->arrived++;
    while (tally->arrived < THREADS && clock_now_ns() < deadline_ns) {
        usleep(100);
    }
    usleep(thread * 500);
    tally->thread_ids[thread] = gettid();
    count_run(job, task, thread);
}

static bool is_asleep(pid_t thread)
{
    char text[1024];
    return read_text_file(path_format("/proc/self/task/%d/stat", thread).text, text, sizeof text) &&
           strstr(text, ") S ");
}

static void idle_workers_sleep_and_all_wake_for_a_job(void **state)
{
    struct thread_pool *pool = NULL;
    assert_ok(thread_pool_open("kvf-compute", THREADS, &pool));
    for (int round = 0; round < 5; round++) {
        struct tally tally = {0};
        thread_pool_run(pool, meet, &tally, THREADS);
        for (size_t thread = 0; thread < THREADS; thread++) {
            assert_int_equal(tally.runs_by_thread[thread], 1);
            EVENTUALLY(thread == 0 || is_asleep(tally.thread_ids[thread]))
                ;
        }
    }
    thread_pool_close(pool);
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_runs_once),
        cmocka_unit_test(idle_workers_sleep_and_all_wake_for_a_job),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
