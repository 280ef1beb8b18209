// Shows how far a download is: a bar on a terminal, and otherwise a few lines in the log.
#ifndef KVFERRY_ENGINE_CHECKPOINT_DOWNLOAD_PROGRESS_H
#define KVFERRY_ENGINE_CHECKPOINT_DOWNLOAD_PROGRESS_H

#include <stdbool.h>
#include <stdint.h>

struct progress {
    uint64_t total_bytes;
    uint64_t received_bytes; // by this process, which is what gives the rate
    uint64_t start_ns;
    uint64_t shown_ns;
    double shown_share;
    bool has_bar;
    bool is_bar_drawn;
};

struct progress progress_start(uint64_t total_bytes, bool allows_bar);

// `new_bytes` have arrived, and with them `done_bytes` are on the disk.
void progress_update(struct progress *progress, uint64_t done_bytes, uint64_t new_bytes);

// Takes the bar off its line, so that the log can have it.
void progress_hide(struct progress *progress);

#endif
