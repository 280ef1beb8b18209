// LMDB's file, as every 0.9 release writes it on a 64-bit, little-endian machine.
//
// The first two pages each hold a commit, and the later one counts. It has the roots of two
// B-trees: one of the free pages, and one whose values are the roots of the named tables.
#ifndef KVFERRY_KVSTORE_DISK_LMDB_PAGES_H
#define KVFERRY_KVSTORE_DISK_LMDB_PAGES_H

#include <stdbool.h>
#include <stdint.h>

#include <lmdb.h>

#define LMDB_MAGIC 0xbeefc0deU
#define LMDB_NO_PAGE UINT64_MAX

_Static_assert(MDB_VERSION_MAJOR == 0 && sizeof(size_t) == 8, "another LMDB has other pages");

enum {
    LMDB_VERSION = 1,
    LMDB_COMMIT_PAGES = 2,
    LMDB_MIN_PAGE_BYTES = 4096,
    LMDB_MAX_PAGE_BYTES = 32768,
    LMDB_MAX_KEY_BYTES = 511,
};

enum lmdb_page_kind {
    LMDB_BRANCH = 1,
    LMDB_LEAF = 2,
    LMDB_OVERFLOW = 4,
    LMDB_COMMIT = 8,
};

enum lmdb_node_flag {
    LMDB_VALUE_OVERFLOWS = 1, // the node has the number of its first page
    LMDB_VALUE_IS_TREE = 2,
};

// In a branch or a leaf, a uint16_t follows for each node in the order of the keys: where it is.
struct lmdb_page {
    uint64_t number;
    uint16_t unused;
    uint16_t kind;
    union {
        struct {
            uint16_t places_end;
            uint16_t nodes_start; // from here they fill the page, each padded to an even size
        };
        uint32_t overflow_pages;
    };
};

struct lmdb_tree {
    uint32_t page_bytes; // in the tree of free pages only
    uint16_t flags;
    uint16_t depth;
    uint64_t page_counts[3];
    uint64_t entry_count;
    uint64_t root;
};

struct lmdb_commit {
    struct lmdb_page page;
    uint32_t magic;
    uint32_t version;
    uint64_t unused[2];
    struct lmdb_tree free_pages; // by the commit that freed them: a count, and falling numbers
    struct lmdb_tree tables;
    uint64_t last_page;
    uint64_t id;
};

// A node of a branch or a leaf. It points into its page.
struct lmdb_node {
    MDB_val key;    // the first of a branch means nothing
    uint64_t child; // of a branch; or the first page of a value that overflows
    MDB_val value;  // if it overflows, only its size
    uint16_t flags;
    size_t size_bytes;
};

bool lmdb_commit_is_sound(const struct lmdb_commit *commit, uint64_t number);

// Whether the nodes fill their part of the page exactly, with none too large and each named once.
bool lmdb_page_is_sound(const struct lmdb_page *page, size_t page_bytes);

// Of a sound page.
size_t lmdb_node_count(const struct lmdb_page *page);
struct lmdb_node lmdb_node(const struct lmdb_page *page, size_t index);

#endif
