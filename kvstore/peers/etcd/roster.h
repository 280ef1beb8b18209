// The members that we know of. One that etcd no longer lists can be kept until a deadline.
#ifndef KVFERRY_KVSTORE_PEERS_ETCD_ROSTER_H
#define KVFERRY_KVSTORE_PEERS_ETCD_ROSTER_H

#include "base/buffer.h"
#include "kvferry.h"

// Starts as {0}.
struct roster {
    struct buffer members; // sorted by address
    bool has_changed;      // the owner clears it
};

static inline bool roster_is_empty(const struct roster *roster)
{
    return roster->members.size == 0;
}

// Also takes back a member's deadline.
kvf_status roster_add(struct roster *roster, const char *address);

// Sets the deadline of a member, or with NULL of all. An earlier one stands.
void roster_doubt(struct roster *roster, const char *address, uint64_t deadline_ns);

// Takes back every deadline.
void roster_keep_all(struct roster *roster);

// Drops the members whose deadline has come, and returns the next deadline.
uint64_t roster_expire(struct roster *roster, uint64_t now_ns);

// The addresses, parted by ','. free() it. NULL for lack of memory.
char *roster_text(const struct roster *roster);
void roster_free(struct roster *roster);

#endif
