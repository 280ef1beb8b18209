#include "engine/checkpoint/download_progress.h"

#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/files.h"
#include "base/log.h"
#include "base/text.h"

#define BAR_INTERVAL_NS (100 * NS_PER_MS)
#define LINE_INTERVAL_NS (2 * NS_PER_SECOND)
#define LINE_INTERVAL_SHARE 0.1
#define ERASE_TO_END "\x1b[K"

struct progress progress_start(uint64_t total_bytes, bool allows_bar)
{
    uint64_t now_ns = clock_now_ns();
    return (struct progress){.total_bytes = total_bytes,
                             .start_ns = now_ns,
                             .shown_ns = now_ns,
                             .has_bar = allows_bar && isatty(STDERR_FILENO)};
}

static struct path describe(const struct progress *progress, uint64_t done_bytes)
{
    double seconds = (double)(progress->shown_ns - progress->start_ns + 1) / (double)NS_PER_SECOND;
    double rate = (double)progress->received_bytes / seconds;
    uint64_t left_s = (uint64_t)((double)(progress->total_bytes - done_bytes) / rate);
    return path_format("%u%% of %s, %s/s, %ju:%02u left", (unsigned)(100 * progress->shown_share),
                       format_size(progress->total_bytes).text, format_size((uint64_t)rate).text,
                       (uintmax_t)(left_s / 60), (unsigned)(left_s % 60));
}

void progress_update(struct progress *progress, uint64_t done_bytes, uint64_t new_bytes)
{
    static const char full_bar[] = "##############################";
    if (new_bytes == 0) {
        return;
    }
    progress->received_bytes += new_bytes;
    uint64_t now_ns = clock_now_ns();
    uint64_t quiet_ns = now_ns - progress->shown_ns;
    double share = (double)done_bytes / (double)progress->total_bytes;
    bool is_due = progress->has_bar ? !progress->is_bar_drawn || quiet_ns >= BAR_INTERVAL_NS
                                    : quiet_ns >= LINE_INTERVAL_NS &&
                                          share >= progress->shown_share + LINE_INTERVAL_SHARE;
    if (!is_due) {
        return;
    }
    progress->shown_ns = now_ns;
    progress->shown_share = share;
    if (progress->has_bar) {
        int width = sizeof full_bar - 1;
        fprintf(stderr, "\r[%-*.*s] %s" ERASE_TO_END, width, (int)(share * width), full_bar,
                describe(progress, done_bytes).text);
        progress->is_bar_drawn = true;
    } else {
        LOG_INFO("downloaded %s", describe(progress, done_bytes).text);
    }
}

void progress_hide(struct progress *progress)
{
    if (progress->is_bar_drawn) {
        fputs("\r" ERASE_TO_END, stderr);
        progress->is_bar_drawn = false;
    }
}
