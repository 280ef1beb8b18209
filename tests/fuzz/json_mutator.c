#include "tests/fuzz/json_mutator.h"

#include <stdlib.h>
#include <string.h>

#include <jansson.h>

static const char edge_values[] =
    "[null, true, false, [], {}, [[]], [null], [\"\"], \"\", \" \", \"\\u0000\", \"a\\u0000b\","
    "\"\\ud83d\\ude00\", 0, 1, 2, 3, 8, 16, 64, -1, 255, 256, 1024, 65535, 65536, 2147483647,"
    "2147483648, 4294967295, 4294967296, 9223372036854775807, -9223372036854775808, 0.0, 0.5, 1.0,"
    "-0.5, 1e-40, 1e-320, 1e19, 3e38, 1e308, -1e308]";

// A value, and where it is.
struct place {
    json_t *parent;
    const char *key; // NULL in an array
    size_t index;
    json_t *value;
};

static void list_places(json_t *parent, struct buffer *places)
{
    struct place place = {.parent = parent};
    json_array_foreach(parent, place.index, place.value) {
        BUFFER_PUSH(places, place);
        list_places(place.value, places);
    }
    json_object_foreach(parent, place.key, place.value) {
        BUFFER_PUSH(places, place);
        list_places(place.value, places);
    }
}

static json_t *new_value(const struct place *place, const struct place *other, unsigned *random)
{
    static json_t *edges;
    edges = edges ? edges : json_loads(edge_values, JSON_ALLOW_NUL, NULL);
    int choice = rand_r(random) % 4;
    if (choice == 0 && json_is_integer(place->value)) {
        return json_integer(json_integer_value(place->value) ^ 1 << rand_r(random) % 12);
    }
    size_t edge = rand_r(random) % json_array_size(edges);
    return json_deep_copy(choice == 1 ? other->value : json_array_get(edges, edge));
}

static void change(const struct place *place, const struct place *other, unsigned *random)
{
    int choice = rand_r(random) % 6;
    if (choice == 0 && place->key) {
        json_object_del(place->parent, place->key);
    } else if (choice == 0) {
        json_array_remove(place->parent, place->index);
    } else if (choice == 1 && !place->key) {
        json_array_append_new(place->parent, json_deep_copy(place->value));
    } else if (choice == 1 && other->key) {
        json_object_set_new(place->parent, other->key, json_deep_copy(other->value));
    } else if (place->key) {
        json_object_set_new(place->parent, place->key, new_value(place, other, random));
    } else {
        json_array_set_new(place->parent, place->index, new_value(place, other, random));
    }
}

// NULL if the part is not JSON. Free it.
static char *mutated_text(struct input part, unsigned *random)
{
    json_t *root = json_loadb((const char *)part.bytes, part.size, JSON_ALLOW_NUL, NULL);
    struct buffer list = {0};
    list_places(root, &list);
    const struct place *places = list.data;
    size_t count = BUFFER_COUNT(list, struct place);
    char *text = NULL;
    if (count > 0) {
        const struct place *other = &places[rand_r(random) % count];
        change(&places[rand_r(random) % count], other, random);
        text = json_dumps(root, JSON_COMPACT);
    }
    buffer_free(&list);
    json_decref(root);
    return text;
}

size_t mutate_json_part(uint8_t *bytes, size_t size, size_t capacity, unsigned seed)
{
    // A part is chosen in proportion to its length.
    const uint8_t *chosen = bytes + rand_r(&seed) % MAX(size, 1);
    struct input rest = {bytes, size};
    struct input part = take_part(&rest);
    while (rest.size > 0 && part.bytes + part.size < chosen) {
        part = take_part(&rest);
    }
    char *text = mutated_text(part, &seed);
    size_t text_bytes = text ? strlen(text) : 0;
    size_t new_size =
        text && size - part.size + text_bytes <= capacity ? size - part.size + text_bytes : 0;
    if (new_size > 0) {
        size_t start = (size_t)(part.bytes - bytes);
        memmove(bytes + start + text_bytes, part.bytes + part.size, size - start - part.size);
        take_bytes(&(struct input){(uint8_t *)text, text_bytes}, bytes + start, text_bytes);
    }
    free(text);
    return new_size;
}
