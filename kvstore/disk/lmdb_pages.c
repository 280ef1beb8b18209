#include "kvstore/disk/lmdb_pages.h"

#include <string.h>

#include "base/util.h"

// Followed by the key, and in a leaf by the value.
struct node_head {
    uint32_t size;  // of the value; in a branch, the low bits of the child
    uint16_t flags; // in a branch, the high bits of the child
    uint16_t key_bytes;
};

_Static_assert(sizeof(struct lmdb_page) == 16 && sizeof(struct lmdb_commit) == 152, "LMDB's own");

bool lmdb_commit_is_sound(const struct lmdb_commit *commit, uint64_t number)
{
    uint32_t page_bytes = commit->free_pages.page_bytes;
    return commit->page.number == number && commit->page.kind == LMDB_COMMIT &&
           commit->magic == LMDB_MAGIC && commit->version == LMDB_VERSION &&
           page_bytes >= LMDB_MIN_PAGE_BYTES && page_bytes <= LMDB_MAX_PAGE_BYTES &&
           (page_bytes & (page_bytes - 1)) == 0 &&
           (commit->free_pages.flags & ~MDB_NOSUBDIR) == MDB_INTEGERKEY &&
           commit->tables.flags == 0 && commit->last_page >= LMDB_COMMIT_PAGES - 1 &&
           commit->id < INT64_MAX && (commit->id == 0 || commit->id % LMDB_COMMIT_PAGES == number);
}

static const uint16_t *places_of(const struct lmdb_page *page)
{
    return (const uint16_t *)(page + 1);
}

size_t lmdb_node_count(const struct lmdb_page *page)
{
    return (page->places_end - sizeof *page) / sizeof(uint16_t);
}

// Reads only the node's head.
static struct lmdb_node node_at(const struct lmdb_page *page, size_t place)
{
    struct node_head head;
    char *start = (char *)page + place;
    memcpy(&head, start, sizeof head);
    struct lmdb_node node = {.key = {head.key_bytes, start + sizeof head}};
    size_t inline_bytes = 0;
    if (page->kind == LMDB_BRANCH) {
        node.child = (uint64_t)head.flags << 32 | head.size;
    } else {
        node.flags = head.flags;
        node.value = (MDB_val){head.size, start + sizeof head + head.key_bytes};
        inline_bytes = head.flags & LMDB_VALUE_OVERFLOWS ? sizeof node.child : head.size;
    }
    node.size_bytes = round_up(sizeof head + head.key_bytes + inline_bytes, 2);
    return node;
}

struct lmdb_node lmdb_node(const struct lmdb_page *page, size_t index)
{
    struct lmdb_node node = node_at(page, places_of(page)[index]);
    if (node.flags & LMDB_VALUE_OVERFLOWS) {
        memcpy(&node.child, node.value.mv_data, sizeof node.child);
    }
    return node;
}

bool lmdb_page_is_sound(const struct lmdb_page *page, size_t page_bytes)
{
    if (page->places_end <= sizeof *page || page->places_end > page->nodes_start ||
        (page->places_end | page->nodes_start) % 2 != 0 || page->nodes_start > page_bytes) {
        return false;
    }
    // LMDB splits a page on the promise that any two nodes fit in one.
    size_t most_bytes = (page_bytes - sizeof *page) / 2 - sizeof(uint16_t);
    bool starts_node[LMDB_MAX_PAGE_BYTES / 2];
    memset(starts_node, 0, page_bytes / 2);
    size_t count = 0;
    for (size_t place = page->nodes_start; place < page_bytes; count++) {
        if (page_bytes - place < sizeof(struct node_head)) {
            return false;
        }
        struct lmdb_node node = node_at(page, place);
        if (node.size_bytes > MIN(most_bytes, page_bytes - place) ||
            node.key.mv_size > LMDB_MAX_KEY_BYTES) {
            return false;
        }
        starts_node[place / 2] = true;
        place += node.size_bytes;
    }
    for (size_t i = 0; i < lmdb_node_count(page); i++) {
        size_t place = places_of(page)[i];
        if (place >= page_bytes || place % 2 != 0 || !starts_node[place / 2]) {
            return false;
        }
        starts_node[place / 2] = false;
    }
    return count == lmdb_node_count(page);
}
