#include "engine/api/workers.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "base/private_fd.h"
#include "base/status.h"
#include "base/thread.h"

enum {
    THREAD_COUNT = 2
};

STAILQ_HEAD(tasks, task);

struct workers {
    pthread_t threads[THREAD_COUNT];
    size_t thread_count;
    struct event *woken;
    int wakeup_fd;

    pthread_mutex_t lock; // for the rest
    pthread_cond_t has_work;
    struct tasks waiting;
    struct tasks done;
    bool is_closing;
};

static struct task *pop(struct tasks *tasks)
{
    struct task *task = STAILQ_FIRST(tasks);
    if (task) {
        STAILQ_REMOVE_HEAD(tasks, link);
    }
    return task;
}

static void *work(void *argument)
{
    struct workers *workers = argument;
    pthread_mutex_lock(&workers->lock);
    while (!workers->is_closing) {
        struct task *task = pop(&workers->waiting);
        if (!task) {
            pthread_cond_wait(&workers->has_work, &workers->lock);
            continue;
        }
        pthread_mutex_unlock(&workers->lock);
        task->run(task->context);
        pthread_mutex_lock(&workers->lock);
        STAILQ_INSERT_TAIL(&workers->done, task, link);
        wakeup_send(workers->wakeup_fd);
    }
    pthread_mutex_unlock(&workers->lock);
    return NULL;
}

static void on_done(evutil_socket_t fd, short what, void *argument)
{
    (void)what;
    struct workers *workers = argument;
    struct tasks done = STAILQ_HEAD_INITIALIZER(done);
    wakeup_clear(fd);
    pthread_mutex_lock(&workers->lock);
    STAILQ_CONCAT(&done, &workers->done);
    pthread_mutex_unlock(&workers->lock);
    for (struct task *task = pop(&done); task; task = pop(&done)) {
        task->finish(task->context);
    }
}

static kvf_status start(struct workers *workers, struct event_base *events, const char *name)
{
    workers->wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (workers->wakeup_fd < 0) {
        return FAIL(KVF_IO_ERROR, "cannot make an eventfd: %s", error_text(errno));
    }
    workers->woken = event_new(events, workers->wakeup_fd, EV_READ | EV_PERSIST, on_done, workers);
    if (!workers->woken || event_add(workers->woken, NULL) != 0) {
        return FAIL_NO_MEMORY();
    }
    for (; workers->thread_count < THREAD_COUNT; workers->thread_count++) {
        TRY(thread_start(&workers->threads[workers->thread_count], name, work, workers));
    }
    return KVF_OK;
}

kvf_status workers_open(struct event_base *events, const char *name, struct workers **opened)
{
    struct workers *workers = malloc(sizeof *workers);
    if (!workers) {
        return FAIL_NO_MEMORY();
    }
    *workers = (struct workers){
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .has_work = PTHREAD_COND_INITIALIZER,
        .waiting = STAILQ_HEAD_INITIALIZER(workers->waiting),
        .done = STAILQ_HEAD_INITIALIZER(workers->done),
    };
    kvf_status status = start(workers, events, name);
    if (status != KVF_OK) {
        workers_close(workers);
        return status;
    }
    *opened = workers;
    return KVF_OK;
}

void workers_submit(struct workers *workers, struct task *task)
{
    pthread_mutex_lock(&workers->lock);
    STAILQ_INSERT_TAIL(&workers->waiting, task, link);
    pthread_mutex_unlock(&workers->lock);
    pthread_cond_signal(&workers->has_work);
}

void workers_close(struct workers *workers)
{
    if (!workers) {
        return;
    }
    pthread_mutex_lock(&workers->lock);
    ASSERT(STAILQ_EMPTY(&workers->waiting) && STAILQ_EMPTY(&workers->done));
    workers->is_closing = true;
    pthread_cond_broadcast(&workers->has_work);
    pthread_mutex_unlock(&workers->lock);
    for (size_t i = 0; i < workers->thread_count; i++) {
        pthread_join(workers->threads[i], NULL);
    }
    if (workers->woken) {
        event_free(workers->woken);
    }
    close_fd(&workers->wakeup_fd);
    free(workers);
}
