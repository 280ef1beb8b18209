#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/digest.h"
#include "base/status.h"
#include "base/text.h"
#include "kvstore/disk/check.h"
#include "tools/commands.h"

enum {
    TERMINAL_INTERVAL_MS = 200,
    LOG_INTERVAL_MS = 5000
};

struct check_flags {
    struct text_list disks;
    bool repair;
};

static const struct flag flags[] = {
    {"disk", OPTION_LIST, offsetof(struct check_flags, disks), "DIR",
     "a directory of the disk tier"},
    {"check/repair", OPTION_SWITCH, offsetof(struct check_flags, repair), NULL,
     "remove what is damaged, and rebuild a damaged index"},
    {0},
};

struct display {
    const char *path;
    bool is_terminal;
    uint64_t next_ns;
};

static void clear_progress(const struct display *display)
{
    fputs(display->is_terminal ? "\r\033[K" : "", stderr);
}

static void show_progress(void *context, const struct check_report *report)
{
    struct display *display = context;
    if (clock_now_ns() < display->next_ns && report->checked_records < report->total_records) {
        return;
    }
    display->next_ns =
        deadline_after_ms(display->is_terminal ? TERMINAL_INTERVAL_MS : LOG_INTERVAL_MS);
    clear_progress(display);
    fprintf(stderr, "%s: %" PRIu64 "%%, %s read%s", display->path,
            100 * report->checked_records / MAX(report->total_records, 1),
            format_size(report->checked_bytes).text, display->is_terminal ? "" : "\n");
}

static void show_damage(void *context, uint64_t file_offset, const kvf_digest *key,
                        const char *what)
{
    const struct display *display = context;
    clear_progress(display);
    printf("%s: chunk %.16s at byte %" PRIu64 ": %s\n", display->path,
           key ? digest_to_hex(key).text : "(unknown)", file_offset, what);
}

static kvf_status check_one(const char *path, bool repair, uint64_t *damaged_count)
{
    struct display display = {path, isatty(STDERR_FILENO), 0};
    struct check_options options = {repair, &display, show_progress, show_damage};
    struct check_report report;
    kvf_status status = check_directory(path, &options, &report);
    clear_progress(&display);
    TRY(status);
    printf("%s: %" PRIu64 " records, %" PRIu64 " shards, %s; %" PRIu64 " damaged%s\n", path,
           report.checked_records, report.checked_shards, format_size(report.checked_bytes).text,
           report.damaged_records, repair && report.damaged_records > 0 ? " and removed" : "");
    *damaged_count += repair ? 0 : report.damaged_records;
    return KVF_OK;
}

static kvf_status check_all(const struct text_list *paths, bool repair)
{
    if (paths->count == 0) {
        return FAIL(KVF_INVALID, "name a directory to check");
    }
    uint64_t damaged_count = 0;
    for (size_t i = 0; i < paths->count; i++) {
        TRY(check_one(paths->items[i], repair, &damaged_count));
    }
    if (damaged_count > 0) {
        return FAIL(KVF_CORRUPT,
                    "%" PRIu64 " records are damaged. Loads of them will miss; "
                    "--repair removes them now",
                    damaged_count);
    }
    return KVF_OK;
}

static kvf_status run_check(const char *const *arguments)
{
    struct check_flags values = {0};
    struct text_list operands = {0};
    kvf_status status = options_parse(flags, arguments, &values, &operands);
    if (status == KVF_OK && operands.count > 0 && values.disks.count > 0 && !values.disks.storage) {
        status = FAIL(KVF_INVALID, "name the directories with --disk or without it, not both ways");
    }
    if (status == KVF_OK) {
        status = check_all(operands.count > 0 ? &operands : &values.disks, values.repair);
    }
    free(values.disks.storage);
    return status;
}

const struct command check_command = {
    "check",
    "DIR... [--repair]",
    "Verify every checksum on the disk tier of a store that is stopped",
    flags,
    NULL,
    run_check,
};
