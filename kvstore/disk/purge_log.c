#include "kvstore/disk/purge_log.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include <xxhash.h>

#include "base/files.h"
#include "base/private_fd.h"
#include "base/status.h"

enum {
    SPARE_BYTES = 64 << 10 // set aside, so that a full disk still takes a purge
};

// The count tells a file that was cut short from one that is whole.
struct heading {
    uint64_t entry_count;
    uint64_t checksum;
};

struct entry {
    struct purge_rule rule;
    uint64_t checksum; // seeded with its number, so that no entry passes for another
};

static struct heading heading_for(uint64_t entry_count)
{
    return (struct heading){entry_count, XXH3_64bits(&entry_count, sizeof entry_count)};
}

static struct entry entry_for(const struct purge_rule *rule, uint64_t number)
{
    return (struct entry){*rule, XXH3_64bits_withSeed(rule, sizeof *rule, number)};
}

static off_t offset_of(uint64_t number)
{
    return (off_t)(sizeof(struct heading) + number * sizeof(struct entry));
}

static kvf_status fail_to_read(const char *path)
{
    return FAIL(KVF_IO_ERROR, "cannot read %s: %s", path, error_text(errno));
}

// Entries beyond the count are of a purge that was cut off. Those that are legible count too.
static kvf_status read_entries(int fd, const char *path, struct purge_log_contents *contents)
{
    struct heading heading = {0};
    TRY(pread(fd, &heading, sizeof heading, 0) < 0 ? fail_to_read(path) : KVF_OK);
    bool is_whole = heading.checksum == heading_for(heading.entry_count).checksum;
    struct entry entries[256];
    uint64_t number = 0;
    for (size_t count = COUNT_OF(entries); count > 0;) {
        ssize_t size = pread(fd, entries, sizeof entries, offset_of(number));
        TRY(size < 0 ? fail_to_read(path) : KVF_OK);
        count = (size_t)size / sizeof *entries;
        for (const struct entry *entry = entries; entry < entries + count; entry++, number++) {
            bool is_legible = entry->checksum == entry_for(&entry->rule, number).checksum;
            TRY(is_legible ? purge_rules_add(&contents->rules, &entry->rule) : KVF_OK);
            is_whole &= is_legible || number >= heading.entry_count;
        }
    }
    contents->entry_count = number;
    contents->state =
        is_whole && number >= heading.entry_count ? PURGE_LOG_WHOLE : PURGE_LOG_DAMAGED;
    contents->has_loose_end = number != heading.entry_count;
    return KVF_OK;
}

kvf_status purge_log_read(const char *path, struct purge_log_contents *contents)
{
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0) {
        return errno == ENOENT ? KVF_OK : fail_to_read(path);
    }
    kvf_status status = read_entries(fd, path, contents);
    close_fd(&fd);
    return status;
}

static void add_entries(struct buffer *bytes, const struct purge_rule *rules, size_t count,
                        uint64_t first_number)
{
    for (size_t i = 0; i < count; i++) {
        struct entry entry = entry_for(&rules[i], first_number + i);
        BUFFER_PUSH(bytes, entry);
    }
}

kvf_status purge_log_write(const char *path, const struct purge_rules *rules)
{
    size_t count = BUFFER_COUNT(rules->sorted, struct purge_rule);
    struct heading heading = heading_for(count);
    struct buffer bytes = {0};
    BUFFER_PUSH(&bytes, heading);
    add_entries(&bytes, rules->sorted.data, count, 0);
    kvf_status status =
        bytes.failed ? FAIL_NO_MEMORY() : write_whole_file(path, bytes.data, bytes.size);
    buffer_free(&bytes);
    return status;
}

kvf_status purge_log_open(struct purge_log *log, const char *path, uint64_t entry_count)
{
    int fd = private_fd(open(path, O_WRONLY | O_CLOEXEC));
    if (fd < 0) {
        return FAIL(KVF_IO_ERROR, "cannot open %s: %s", path, error_text(errno));
    }
    fallocate(fd, FALLOC_FL_KEEP_SIZE, offset_of(entry_count), SPARE_BYTES);
    *log = (struct purge_log){true, fd, entry_count};
    return KVF_OK;
}

static int write_durably(int fd, const void *bytes, size_t size, off_t offset)
{
    ssize_t written = lseek(fd, offset, SEEK_SET) < 0 ? -1 : write(fd, bytes, size);
    if (written != (ssize_t)size) {
        return written < 0 ? errno : ENOSPC;
    }
    return fdatasync(fd) == 0 ? 0 : errno;
}

// The count follows the entries to the disk, so a crash never looks like damage.
int purge_log_append(struct purge_log *log, const struct purge_rule *rules, size_t count)
{
    struct buffer bytes = {0};
    add_entries(&bytes, rules, count, log->entry_count);
    struct heading heading = heading_for(log->entry_count + count);
    int error = bytes.failed
                    ? ENOMEM
                    : write_durably(log->fd, bytes.data, bytes.size, offset_of(log->entry_count));
    error = error != 0 ? error : write_durably(log->fd, &heading, sizeof heading, 0);
    log->entry_count += error == 0 ? count : 0;
    buffer_free(&bytes);
    return error;
}

void purge_log_close(struct purge_log *log)
{
    if (log->is_open) {
        close_fd(&log->fd);
    }
    log->is_open = false;
}
