#include "kvstore/peers/hint_table.h"

#include <stdlib.h>

#include "base/status.h"

enum {
    FIRST_BUCKET_COUNT = 1024,
    MAX_ENTRIES = 1 << 25,
    TAILS_NODE = 0, // no node has this id
};

// A node's hint; or, under TAILS_NODE, how many tails of one length lie beneath a key.
struct entry {
    uint32_t next;
    uint16_t covered;
    uint16_t tail_tokens;
    uint64_t key;
    uint64_t node_id;
    union {
        uint64_t parent;
        uint64_t tail_count;
    };
};

static struct entry *entry_at(const struct hint_table *table, uint32_t id)
{
    return id ? (struct entry *)table->entries.records + id : NULL;
}

static uint32_t *bucket_of(const struct hint_table *table, uint64_t key)
{
    return &table->buckets[key & (table->bucket_count - 1)];
}

kvf_status hint_table_open(struct hint_table *table)
{
    *table = (struct hint_table){.buckets = calloc(FIRST_BUCKET_COUNT, sizeof *table->buckets),
                                 .bucket_count = FIRST_BUCKET_COUNT};
    TRY(table->buckets ? KVF_OK : FAIL_NO_MEMORY());
    return arena_open(&table->entries, sizeof(struct entry), MAX_ENTRIES);
}

void hint_table_close(struct hint_table *table)
{
    arena_close(&table->entries);
    free(table->buckets);
}

static void link_entry(struct hint_table *table, uint32_t id)
{
    uint32_t *bucket = bucket_of(table, entry_at(table, id)->key);
    entry_at(table, id)->next = *bucket;
    *bucket = id;
}

static void grow(struct hint_table *table)
{
    uint32_t *old = table->buckets;
    uint32_t old_count = table->bucket_count;
    uint32_t *buckets = calloc(2 * (size_t)old_count, sizeof *buckets);
    if (!buckets) {
        return;
    }
    table->buckets = buckets;
    table->bucket_count *= 2;
    for (uint32_t bucket = 0; bucket < old_count; bucket++) {
        for (uint32_t id = old[bucket], next; id != 0; id = next) {
            next = entry_at(table, id)->next;
            link_entry(table, id);
        }
    }
    free(old);
}

// The link that leads to the entry, or the empty one at the end of its bucket.
static uint32_t *find(const struct hint_table *table, uint64_t key, uint64_t node_id,
                      uint16_t tail_tokens)
{
    uint32_t *link = bucket_of(table, key);
    for (struct entry *entry; (entry = entry_at(table, *link)); link = &entry->next) {
        if (entry->key == key && entry->node_id == node_id &&
            (node_id != TAILS_NODE || entry->tail_tokens == tail_tokens)) {
            break;
        }
    }
    return link;
}

static struct entry *add(struct hint_table *table, struct entry entry)
{
    uint32_t id = arena_take(&table->entries);
    ASSERT(id != 0);
    *entry_at(table, id) = entry;
    link_entry(table, id);
    return entry_at(table, id);
}

static void unlink_entry(struct hint_table *table, uint32_t *link)
{
    uint32_t id = *link;
    ASSERT(id != 0);
    *link = entry_at(table, id)->next;
    arena_give(&table->entries, id);
}

static void withdraw(struct hint_table *table, struct entry hint)
{
    unlink_entry(table, find(table, hint.key, hint.node_id, 0));
    table->hint_count--;
    if (hint.tail_tokens > 0) {
        uint32_t *link = find(table, hint.parent, TAILS_NODE, hint.tail_tokens);
        ASSERT(*link != 0);
        if (--entry_at(table, *link)->tail_count == 0) {
            unlink_entry(table, link);
        }
    }
}

void hint_table_put(struct hint_table *table, uint64_t node_id, const struct hint *hint)
{
    const struct entry *old = entry_at(table, *find(table, hint->key, node_id, 0));
    if (old) {
        withdraw(table, *old);
    }
    if (hint->covered == 0 || table->entries.count + 2 > table->entries.capacity) {
        return;
    }
    if (table->entries.count >= table->bucket_count) {
        grow(table);
    }
    add(table,
        (struct entry){0, hint->covered, hint->tail_tokens, hint->key, node_id, {hint->parent}});
    table->hint_count++;
    if (hint->tail_tokens > 0) {
        struct entry *tails =
            entry_at(table, *find(table, hint->parent, TAILS_NODE, hint->tail_tokens));
        tails = tails ? tails
                      : add(table,
                            (struct entry){.tail_tokens = hint->tail_tokens, .key = hint->parent});
        tails->tail_count++;
    }
}

// A free record reads as one of TAILS_NODE.
void hint_table_forget(struct hint_table *table, uint64_t node_id)
{
    for (uint32_t id = 1; id < table->entries.next_unused; id++) {
        if (entry_at(table, id)->node_id == node_id) {
            withdraw(table, *entry_at(table, id));
        }
    }
}

void hint_table_locate(const struct hint_table *table, uint64_t asker_id,
                       const struct locate_request *request, const uint64_t *keys,
                       struct buffer *locations)
{
    uint32_t tail_count = 0;
    for (uint32_t i = 0; i < request->key_count; i++) {
        uint32_t holder_count = 0;
        for (const struct entry *entry = entry_at(table, *bucket_of(table, keys[i])); entry;
             entry = entry_at(table, entry->next)) {
            bool is_tails = entry->node_id == TAILS_NODE;
            if (entry->key == keys[i] && entry->node_id != asker_id &&
                (is_tails ? request->wants_tails && tail_count++ < MAX_LOCATED_TAILS
                          : holder_count++ < MAX_HOLDERS)) {
                struct location location = {entry->node_id, i, entry->covered,
                                            is_tails ? entry->tail_tokens : 0};
                BUFFER_PUSH(locations, location);
            }
        }
    }
}
