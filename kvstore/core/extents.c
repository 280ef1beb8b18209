#include "kvstore/core/extents.h"

#include "base/util.h"

struct hole {
    uint32_t first_page;
    uint32_t page_count;
    uint32_t largest; // page count in this subtree
    uint32_t lower;
    uint32_t higher;
};

struct halves {
    uint32_t below;
    uint32_t rest;
};

// Id 0 is a hole of no pages, which spares the checks for a missing child.
static struct hole *hole_at(const struct extents *extents, uint32_t id)
{
    return (struct hole *)extents->holes.records + id;
}

// A treap wants priorities that have nothing to do with addresses.
static uint32_t priority(uint32_t id)
{
    id = (id ^ id >> 16) * 0x45d9f3bU;
    id = (id ^ id >> 16) * 0x45d9f3bU;
    return id ^ id >> 16;
}

static uint32_t update(struct extents *extents, uint32_t id)
{
    struct hole *hole = hole_at(extents, id);
    uint32_t beneath =
        MAX(hole_at(extents, hole->lower)->largest, hole_at(extents, hole->higher)->largest);
    hole->largest = MAX(hole->page_count, beneath);
    return id;
}

static struct halves split(struct extents *extents, uint32_t id, uint32_t page)
{
    if (id == 0) {
        return (struct halves){0, 0};
    }
    struct hole *hole = hole_at(extents, id);
    if (hole->first_page < page) {
        struct halves halves = split(extents, hole->higher, page);
        hole->higher = halves.below;
        return (struct halves){update(extents, id), halves.rest};
    }
    struct halves halves = split(extents, hole->lower, page);
    hole->lower = halves.rest;
    return (struct halves){halves.below, update(extents, id)};
}

static uint32_t join(struct extents *extents, uint32_t low, uint32_t high)
{
    if (low == 0 || high == 0) {
        return low | high;
    }
    if (priority(low) > priority(high)) {
        hole_at(extents, low)->higher = join(extents, hole_at(extents, low)->higher, high);
        return update(extents, low);
    }
    hole_at(extents, high)->lower = join(extents, low, hole_at(extents, high)->lower);
    return update(extents, high);
}

// Takes from the lowest hole that fits, which must exist. Returns the subtree's new root.
static uint32_t carve(struct extents *extents, uint32_t id, uint32_t page_count,
                      uint32_t *first_page)
{
    struct hole *hole = hole_at(extents, id);
    if (hole_at(extents, hole->lower)->largest >= page_count) {
        hole->lower = carve(extents, hole->lower, page_count, first_page);
    } else if (hole->page_count < page_count) {
        hole->higher = carve(extents, hole->higher, page_count, first_page);
    } else {
        *first_page = hole->first_page;
        hole->first_page += page_count;
        hole->page_count -= page_count;
    }
    if (hole->page_count > 0) {
        return update(extents, id);
    }
    uint32_t joined = join(extents, hole->lower, hole->higher);
    arena_give(&extents->holes, id);
    return joined;
}

bool extents_take(struct extents *extents, uint32_t page_count, uint32_t from_page,
                  uint32_t *first_page)
{
    ASSERT(page_count > 0);
    if (hole_at(extents, extents->root)->largest < page_count) {
        return false;
    }
    struct halves halves = split(extents, extents->root, from_page);
    bool fits_in_rest = hole_at(extents, halves.rest)->largest >= page_count;
    uint32_t *tree = fits_in_rest ? &halves.rest : &halves.below;
    *tree = carve(extents, *tree, page_count, first_page);
    extents->root = join(extents, halves.below, halves.rest);
    extents->free_pages -= page_count;
    return true;
}

static uint32_t outermost(const struct extents *extents, uint32_t id, bool highest)
{
    for (;;) {
        uint32_t next = highest ? hole_at(extents, id)->higher : hole_at(extents, id)->lower;
        if (next == 0) {
            return id;
        }
        id = next;
    }
}

static void give_within_slab(struct extents *extents, uint32_t first, uint32_t end)
{
    struct halves halves = split(extents, extents->root, first);
    uint32_t before_id = outermost(extents, halves.below, true);
    uint32_t after_id = outermost(extents, halves.rest, false);
    struct hole before = *hole_at(extents, before_id);
    struct hole after = *hole_at(extents, after_id);
    ASSERT(before.first_page + before.page_count <= first &&
           (!after_id || after.first_page >= end));

    if (before.first_page + before.page_count == first && first % extents->slab_pages != 0) {
        halves.below = split(extents, halves.below, before.first_page).below;
        arena_give(&extents->holes, before_id);
        first = before.first_page;
    }
    if (after.first_page == end && end % extents->slab_pages != 0) {
        halves.rest = split(extents, halves.rest, end + 1).rest;
        arena_give(&extents->holes, after_id);
        end += after.page_count;
    }
    uint32_t id = arena_take(&extents->holes);
    ASSERT(id != 0);
    *hole_at(extents, id) = (struct hole){first, end - first, end - first, 0, 0};
    extents->root = join(extents, join(extents, halves.below, id), halves.rest);
}

void extents_give(struct extents *extents, uint32_t first_page, uint32_t page_count)
{
    extents->free_pages += page_count;
    while (page_count > 0) {
        uint32_t count = MIN(page_count, extents->slab_pages - first_page % extents->slab_pages);
        give_within_slab(extents, first_page, first_page + count);
        first_page += count;
        page_count -= count;
    }
}

kvf_status extents_open(struct extents *extents, uint32_t page_count, uint32_t slab_pages)
{
    // Within a slab, holes alternate with runs in use. There are at most 2^28 shards.
    uint32_t most_holes = MIN(page_count / 2, 1U << 28) + page_count / slab_pages + 2;
    *extents = (struct extents){.slab_pages = slab_pages};
    return arena_open(&extents->holes, sizeof(struct hole), most_holes);
}

void extents_close(struct extents *extents)
{
    arena_close(&extents->holes);
}
