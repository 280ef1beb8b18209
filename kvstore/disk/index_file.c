#include "kvstore/disk/index_file.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/status.h"
#include "kvstore/disk/lmdb_pages.h"

enum {
    MAX_DEPTH = 16,
    READ_AHEAD_BYTES = 128 << 10, // a longer request may be cut to the drive's limit
};

// The trees are our tables, and these.
enum {
    TREE_OF_TABLES = RECORD_TABLES,
    TREE_OF_FREE_PAGES,
};

const char *const record_table_names[RECORD_TABLES] = {"runs", "namespaces", "purges"};

// 0 is any.
static const size_t key_bytes[] = {[TABLE_RUNS] = sizeof(uint32_t),
                                   [TABLE_SPACES] = sizeof(kvf_digest),
                                   [TABLE_PURGES] = sizeof(kvf_digest),
                                   [TREE_OF_TABLES] = 0,
                                   [TREE_OF_FREE_PAGES] = sizeof(uint64_t)};

struct walker {
    struct index_walk *walk;
    int fd;
    struct lmdb_commit commit;
    size_t page_bytes;
    uint64_t page_count; // that the commit has and the file holds
    uint8_t *is_claimed; // a bit for each: no page may be used or free twice
    uint8_t *pages;      // one for each level of a tree
    struct buffer overflow;
    struct lmdb_tree tables[RECORD_TABLES];

    int tree; // being walked
    uint64_t entry_count;
};

// Keys from `low` to below `high`. Either may be NULL.
struct bounds {
    const MDB_val *low;
    const MDB_val *high;
};

// Returns false, for the callers that have found something unsound.
static bool note_damage(struct walker *walker, const char *what, uint64_t page)
{
    struct index_walk *walk = walker->walk;
    if (walk->damage[0] == '\0') {
        snprintf(walk->damage, sizeof walk->damage, "page %" PRIu64 " %s", page, what);
    }
    for (int table = 0; table < RECORD_TABLES; table++) {
        walk->may_lack[table] |= walker->tree == table || walker->tree == TREE_OF_TABLES;
    }
    return false;
}

static bool read_bytes(struct walker *walker, void *bytes, size_t size, uint64_t page)
{
    ssize_t result = pread(walker->fd, bytes, size, (off_t)(page * walker->page_bytes));
    return result == (ssize_t)size ||
           note_damage(walker, result < 0 ? "cannot be read" : "was cut short", page);
}

static bool claim(struct walker *walker, uint64_t page)
{
    if (page < LMDB_COMMIT_PAGES || page >= walker->page_count) {
        return note_damage(walker, "is out of range", page);
    }
    bool was_claimed = walker->is_claimed[page / 8] >> page % 8 & 1;
    walker->is_claimed[page / 8] |= (uint8_t)(1 << page % 8);
    return !was_claimed || note_damage(walker, "is used twice", page);
}

static uint64_t number_at(const void *bytes, size_t index)
{
    uint64_t number = 0;
    memcpy(&number, (const char *)bytes + index * sizeof number, sizeof number);
    return number;
}

// ---- Leaves ----

// Points the node's value at a copy.
static bool read_overflow(struct walker *walker, struct lmdb_node *node)
{
    struct lmdb_page head;
    uint64_t first = node->child;
    size_t size = sizeof head + node->value.mv_size;
    if (!claim(walker, first) || !read_bytes(walker, &head, sizeof head, first)) {
        return false;
    }
    if (head.number != first || head.kind != LMDB_OVERFLOW ||
        head.overflow_pages < divide_up(size, walker->page_bytes)) {
        return note_damage(walker, "is malformed", first);
    }
    for (uint64_t i = 1; i < head.overflow_pages; i++) {
        if (!claim(walker, first + i)) {
            return false;
        }
    }
    walker->overflow.size = 0;
    char *bytes = buffer_extend(&walker->overflow, size);
    node->value.mv_data = bytes ? bytes + sizeof head : NULL;
    return bytes && read_bytes(walker, bytes, size, first);
}

static bool take_free_pages(struct walker *walker, const struct lmdb_node *node)
{
    uint64_t commit_id = number_at(node->key.mv_data, 0);
    size_t room = node->value.mv_size / sizeof(uint64_t);
    uint64_t count = room > 0 ? number_at(node->value.mv_data, 0) : 0;
    bool is_sound = commit_id > 0 && commit_id <= walker->commit.id && count < room;
    for (uint64_t i = 1, previous = UINT64_MAX; is_sound && i <= count; i++) {
        uint64_t page = number_at(node->value.mv_data, i);
        is_sound = page < previous && claim(walker, page);
        previous = page;
    }
    return is_sound;
}

static bool take_table(struct walker *walker, const struct lmdb_node *node)
{
    for (size_t table = 0; table < RECORD_TABLES; table++) {
        if (node->key.mv_size == strlen(record_table_names[table]) &&
            memcmp(node->key.mv_data, record_table_names[table], node->key.mv_size) == 0 &&
            node->value.mv_size == sizeof(struct lmdb_tree)) {
            memcpy(&walker->tables[table], node->value.mv_data, node->value.mv_size);
            return walker->tables[table].flags == 0;
        }
    }
    return false;
}

static bool take_entry(struct walker *walker, struct lmdb_node node)
{
    walker->entry_count++;
    if (walker->tree == TREE_OF_TABLES) {
        return node.flags == LMDB_VALUE_IS_TREE && take_table(walker, &node);
    }
    if (node.flags != 0 && (node.flags != LMDB_VALUE_OVERFLOWS || !read_overflow(walker, &node))) {
        return false;
    }
    if (walker->tree == TREE_OF_FREE_PAGES) {
        return take_free_pages(walker, &node);
    }
    return walker->walk->take(walker->walk->context, walker->tree, node.key, node.value);
}

// ---- Trees ----

static bool is_below(const struct walker *walker, const MDB_val *left, const MDB_val *right)
{
    if (walker->tree == TREE_OF_FREE_PAGES) {
        return number_at(left->mv_data, 0) < number_at(right->mv_data, 0);
    }
    int order = memcmp(left->mv_data, right->mv_data, MIN(left->mv_size, right->mv_size));
    return order < 0 || (order == 0 && left->mv_size < right->mv_size);
}

static bool has_ordered_keys(const struct walker *walker, const struct lmdb_page *page,
                             struct bounds bounds)
{
    size_t first = page->kind == LMDB_BRANCH;
    size_t size = key_bytes[walker->tree];
    MDB_val previous = {0};
    for (size_t i = first; i < lmdb_node_count(page); i++) {
        MDB_val key = lmdb_node(page, i).key;
        if ((size != 0 && key.mv_size != size) ||
            (i > first ? !is_below(walker, &previous, &key)
                       : bounds.low && is_below(walker, &key, bounds.low))) {
            return false;
        }
        previous = key;
    }
    return previous.mv_data && (!bounds.high || is_below(walker, &previous, bounds.high));
}

// `height` is 0 for a leaf. What lies beneath a damaged page is passed over.
static void walk_page(struct walker *walker, uint64_t number, size_t height, struct bounds bounds)
{
    struct lmdb_page *page = (struct lmdb_page *)(walker->pages + height * walker->page_bytes);
    if (!read_bytes(walker, page, walker->page_bytes, MIN(number, walker->page_count))) {
        return;
    }
    if (page->number != number || page->kind != (height > 0 ? LMDB_BRANCH : LMDB_LEAF) ||
        !lmdb_page_is_sound(page, walker->page_bytes) || !has_ordered_keys(walker, page, bounds)) {
        note_damage(walker, "is malformed", number);
        return;
    }
    size_t count = claim(walker, number) ? lmdb_node_count(page) : 0;
    for (size_t i = 0; i < count; i++) {
        struct lmdb_node node = lmdb_node(page, i);
        if (height > 0) {
            MDB_val next = i + 1 < count ? lmdb_node(page, i + 1).key : (MDB_val){0};
            walk_page(walker, node.child, height - 1,
                      (struct bounds){i > 0 ? &node.key : bounds.low,
                                      i + 1 < count ? &next : bounds.high});
        } else if (!take_entry(walker, node)) {
            note_damage(walker, "has a damaged record", number);
        }
    }
}

// `parent` is the page that describes the tree.
static void walk_tree(struct walker *walker, int which, const struct lmdb_tree *tree,
                      uint64_t parent)
{
    walker->tree = which;
    walker->entry_count = 0;
    if (tree->depth > 0 && tree->depth <= MAX_DEPTH) {
        walk_page(walker, tree->root, tree->depth - 1, (struct bounds){NULL, NULL});
    }
    bool is_empty = tree->depth == 0 && tree->root == LMDB_NO_PAGE;
    if (walker->entry_count != tree->entry_count || is_empty != (walker->entry_count == 0)) {
        note_damage(walker, "has a wrong count", parent);
    }
}

static void walk_trees(struct walker *walker)
{
    const struct lmdb_commit *commit = &walker->commit;
    for (int table = 0; table < RECORD_TABLES; table++) {
        walker->tables[table].root = LMDB_NO_PAGE;
    }
    walk_tree(walker, TREE_OF_TABLES, &commit->tables, commit->page.number);
    if (walker->entry_count != (commit->id > 0 ? RECORD_TABLES : 0)) {
        note_damage(walker, "lacks a table", commit->page.number);
    }
    for (int table = RECORD_TABLES - 1; table >= 0; table--) {
        walk_tree(walker, table, &walker->tables[table], commit->tables.root);
    }
    walk_tree(walker, TREE_OF_FREE_PAGES, &commit->free_pages, commit->page.number);
}

// ---- The file ----

static bool read_commit(struct walker *walker, uint64_t number, struct lmdb_commit *commit)
{
    return read_bytes(walker, commit, sizeof *commit, number) &&
           (lmdb_commit_is_sound(commit, number) || note_damage(walker, "is malformed", number));
}

// If one is damaged, the other still leads to a whole index. False if neither is of use.
static bool choose_commit(struct walker *walker)
{
    struct lmdb_commit first;
    struct lmdb_commit second;
    bool has_first = read_commit(walker, 0, &first);
    walker->page_bytes = has_first ? first.free_pages.page_bytes
                                   : (size_t)MIN(sysconf(_SC_PAGESIZE), LMDB_MAX_PAGE_BYTES);
    bool has_second =
        read_commit(walker, 1, &second) && (second.free_pages.page_bytes == walker->page_bytes ||
                                            note_damage(walker, "is malformed", 1));
    if (!has_first && !has_second) {
        return false;
    }
    walker->commit = has_first && (!has_second || first.id >= second.id) ? first : second;
    if (has_first && has_second && walker->commit.id - MIN(first.id, second.id) > 1) {
        note_damage(walker, "is out of step", walker->commit.page.number);
    }
    return true;
}

kvf_status index_file_walk(int fd, struct index_walk *walk)
{
    *walk = (struct index_walk){walk->take, .context = walk->context};
    struct stat file;
    if (fstat(fd, &file) != 0 || !S_ISREG(file.st_mode)) {
        return FAIL(KVF_IO_ERROR, "it is not a file");
    }
    // The trees are not in the order of the file, which is the quick one on a drive.
    for (off_t offset = 0; offset < file.st_size; offset += READ_AHEAD_BYTES) {
        posix_fadvise(fd, offset, READ_AHEAD_BYTES, POSIX_FADV_WILLNEED);
    }
    struct walker walker = {walk, fd, .tree = TREE_OF_TABLES};
    if (!choose_commit(&walker)) {
        return KVF_OK;
    }
    uint64_t held_count = (uint64_t)file.st_size / walker.page_bytes;
    if (held_count <= walker.commit.last_page) {
        walker.tree = TREE_OF_FREE_PAGES; // no table need have lost anything
        note_damage(&walker, "was cut short", held_count);
    }
    walker.page_count =
        held_count <= walker.commit.last_page ? held_count : walker.commit.last_page + 1;
    walker.is_claimed = calloc(walker.page_count / 8 + 1, 1);
    walker.pages = malloc(MAX_DEPTH * walker.page_bytes);
    bool has_memory = walker.is_claimed && walker.pages;
    if (has_memory) {
        walk_trees(&walker);
    }
    has_memory &= !walker.overflow.failed;
    free(walker.is_claimed);
    free(walker.pages);
    buffer_free(&walker.overflow);
    return has_memory ? KVF_OK : FAIL_NO_MEMORY();
}
