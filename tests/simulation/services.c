// Keeps programs running.
#include "tests/simulation/os/threads.h"
#include "tests/simulation/trace.h"
#include "tests/simulation/world.h"

static void *supervise(void *argument)
{
    struct service *service = argument;
    while (service->is_wanted) {
        service->process = process_start(service->name, service->machine, service->run, service);
        process_join(service->process);
        thread_sleep(draw_scaled(NS_PER_MS, 2 * NS_PER_SECOND));
    }
    return NULL;
}

void service_start(struct service *service)
{
    service->is_wanted = true;
    service->process = NULL;
    service->supervisor = thread_spawn(this_process(), supervise, service);
    while (!service->process) {
        thread_sleep(0);
    }
}

void service_stop(struct service *service)
{
    service->is_wanted = false;
    process_ask_to_stop(service->process);
    thread_join(service->supervisor);
}
