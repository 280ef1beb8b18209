#include "tests/simulation/os/threads.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <ucontext.h>

#include "tests/simulation/os/faults.h"
#include "tests/simulation/os/replace.h"
#include "tests/simulation/trace.h"

#define STACK_BYTES (256 * KIB)
#define GUARD_BYTES (64 * KIB)
#define LONGEST_RUN_NS (3600 * NS_PER_SECOND)

enum {
    MAX_THREADS = 256,
    MOST_TURNS = 2 * 1000 * 1000,
};

struct thread {
    struct process *process;
    const void *awaited;
    uint64_t due_ns;
    uint64_t number;
    bool has_ended;
    void *(*run)(void *);
    void *argument;
    char *stack;
    ucontext_t context;
};

REAL(void *, mmap, void *address, size_t size, int protection, int flags, int fd, off_t offset);

uint64_t now_ns = NS_PER_SECOND;
static struct thread *running;
static struct thread *threads[MAX_THREADS];
static uint32_t thread_count;
static char *spare_stacks[MAX_THREADS];
static uint32_t spare_count;
static uint64_t preemption_odds;

#ifdef __SANITIZE_ADDRESS__
#define LEAVE_STACK(saved, next) __sanitizer_start_switch_fiber(saved, (next)->stack, STACK_BYTES)
#define ENTER_STACK(saved) __sanitizer_finish_switch_fiber(saved, NULL, NULL)
#else
#define LEAVE_STACK(saved, next) (void)(saved)
#define ENTER_STACK(saved) (void)(saved)
#endif

// Not swapcontext, at which the address sanitizer forgets what it knows of the stack.
static void switch_to(struct thread *next)
{
    int error = errno;
    void *sanitizer_state = NULL;
    volatile bool is_back = false;
    if (running) {
        getcontext(&running->context);
    }
    if (!is_back) {
        is_back = true;
        running = next;
        LEAVE_STACK(&sanitizer_state, next);
        setcontext(&next->context);
    }
    ENTER_STACK(sanitizer_state);
    errno = error;
}

static void take_turns(void)
{
    static uint64_t turn_count;
    struct thread *ready[MAX_THREADS];
    uint32_t ready_count = 0;
    uint64_t soonest_ns = NO_DEADLINE;
    for (uint32_t i = 0; i < thread_count; i++) {
        uint64_t due_ns = MAX(MAX(threads[i]->due_ns, threads[i]->process->thaws_ns), now_ns);
        if (due_ns < soonest_ns) {
            soonest_ns = due_ns;
            ready_count = 0;
        }
        if (due_ns == soonest_ns) {
            ready[ready_count++] = threads[i];
        }
    }
    REQUIRE(soonest_ns < LONGEST_RUN_NS, "something waits for ever");
    REQUIRE(++turn_count < MOST_TURNS, "something spins");
    now_ns = soonest_ns;
    struct thread *next = ready[draw_below(ready_count)];
    trace_value(next->number << 48 ^ now_ns);
    if (next != running) {
        switch_to(next);
    }
}

static void retire(uint32_t place)
{
    struct thread *thread = threads[place];
    threads[place] = threads[--thread_count];
    spare_stacks[spare_count++] = thread->stack;
    thread->has_ended = true;
    threads_wake_all(thread);
}

static void run_thread(void)
{
    ENTER_STACK(NULL);
    running->run(running->argument);
    uint32_t place = 0;
    while (threads[place] != running) {
        place++;
    }
    retire(place);
    take_turns();
}

static char *take_stack(void)
{
    if (spare_count > 0) {
        char *stack = spare_stacks[--spare_count];
        ASAN_UNPOISON_MEMORY_REGION(stack, STACK_BYTES);
        return stack;
    }
    char *guard = real_mmap(NULL, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    ASSERT(guard != MAP_FAILED && mprotect(guard, GUARD_BYTES, PROT_NONE) == 0);
    return guard + GUARD_BYTES;
}

struct thread *thread_spawn(struct process *process, void *(*run)(void *), void *argument)
{
    static uint64_t last_number;
    ASSERT(thread_count < MAX_THREADS);
    struct thread *thread = threads[thread_count++] = own_memory(sizeof *thread);
    *thread = (struct thread){.process = process,
                              .number = ++last_number,
                              .run = run,
                              .argument = argument,
                              .stack = take_stack()};
    getcontext(&thread->context);
    thread->context.uc_stack = (stack_t){.ss_sp = thread->stack, .ss_size = STACK_BYTES};
    makecontext(&thread->context, run_thread, 0);
    return thread;
}

void thread_join(struct thread *thread)
{
    while (!thread->has_ended) {
        thread_wait(thread, NO_DEADLINE);
    }
}

void threads_run(void)
{
    preemption_odds = draw_scaled(2, 64);
    take_turns();
    __builtin_unreachable();
}

struct process *this_process(void)
{
    return running ? running->process : NULL;
}

bool thread_wait(const void *object, uint64_t deadline_ns)
{
    running->awaited = object;
    running->due_ns = deadline_ns;
    take_turns();
    bool was_woken = running->awaited != object;
    running->awaited = NULL;
    return was_woken;
}

void thread_sleep(uint64_t duration_ns)
{
    thread_wait(NULL, now_ns + duration_ns);
}

static void wake(const void *object, uint32_t first, uint32_t most)
{
    for (uint32_t i = 0, place = first; i < thread_count && most > 0; i++, place++) {
        struct thread *thread = threads[place < thread_count ? place : place - thread_count];
        if (thread->awaited == object) {
            thread->awaited = NULL;
            thread->due_ns = 0;
            most--;
        }
    }
}

void threads_wake_all(const void *object)
{
    wake(object, 0, MAX_THREADS);
}

void threads_wake_one(const void *object)
{
    wake(object, (uint32_t)draw_below(thread_count), 1);
}

void thread_preempt(void)
{
    if (running && one_in(preemption_odds)) {
        thread_sleep(fault_strikes(FAULT_SLOW_THREAD) ? draw_scaled(NS_PER_US, 2 * NS_PER_MS) : 0);
    }
}

uint32_t threads_end(const struct process *process)
{
    uint32_t count = 0;
    for (uint32_t place = thread_count; place-- > 0;) {
        if (threads[place]->process == process && threads[place] != running) {
            retire(place);
            count++;
        }
    }
    return count;
}
