#include "kvstore/peers/etcd/roster.h"

#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/status.h"
#include "kvstore/peers/etcd/settings.h"

struct member {
    char address[ADDRESS_BYTES];
    uint64_t deadline_ns;
};

static size_t count_members(const struct roster *roster)
{
    return BUFFER_COUNT(roster->members, struct member);
}

kvf_status roster_add(struct roster *roster, const char *address)
{
    struct member *members = roster->members.data;
    size_t count = count_members(roster);
    size_t place = 0;
    while (place < count && strcmp(members[place].address, address) < 0) {
        place++;
    }
    if (place == count || strcmp(members[place].address, address) != 0) {
        if (!buffer_extend(&roster->members, sizeof *members)) {
            roster->members.failed = false; // what it held is intact
            return FAIL_NO_MEMORY();
        }
        members = roster->members.data;
        memmove(&members[place + 1], &members[place], (count - place) * sizeof *members);
        snprintf(members[place].address, ADDRESS_BYTES, "%s", address);
        roster->has_changed = true;
    }
    members[place].deadline_ns = NO_DEADLINE;
    return KVF_OK;
}

void roster_doubt(struct roster *roster, const char *address, uint64_t deadline_ns)
{
    struct member *members = roster->members.data;
    for (size_t i = 0; i < count_members(roster); i++) {
        if (!address || strcmp(members[i].address, address) == 0) {
            members[i].deadline_ns = MIN(members[i].deadline_ns, deadline_ns);
        }
    }
}

void roster_keep_all(struct roster *roster)
{
    struct member *members = roster->members.data;
    for (size_t i = 0; i < count_members(roster); i++) {
        members[i].deadline_ns = NO_DEADLINE;
    }
}

uint64_t roster_expire(struct roster *roster, uint64_t now_ns)
{
    struct member *members = roster->members.data;
    uint64_t next_ns = NO_DEADLINE;
    size_t kept = 0;
    for (size_t i = 0; i < count_members(roster); i++) {
        if (members[i].deadline_ns > now_ns) {
            next_ns = MIN(next_ns, members[i].deadline_ns);
            members[kept++] = members[i];
        }
    }
    roster->has_changed |= kept < count_members(roster);
    roster->members.size = kept * sizeof *members;
    return next_ns;
}

char *roster_text(const struct roster *roster)
{
    const struct member *members = roster->members.data;
    struct buffer text = {0};
    for (size_t i = 0; i < count_members(roster); i++) {
        buffer_printf(&text, "%s%s", i > 0 ? "," : "", members[i].address);
    }
    buffer_append(&text, "", 1);
    if (text.failed) {
        buffer_free(&text);
    }
    return text.data;
}

void roster_free(struct roster *roster)
{
    buffer_free(&roster->members);
}
