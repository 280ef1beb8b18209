// What the tests of the disk tier start with: a client, a small model's rank and a text. Each
// starts its own store.
#ifndef KVFERRY_TESTS_SUPPORT_DRIVE_FIXTURE_H
#define KVFERRY_TESTS_SUPPORT_DRIVE_FIXTURE_H

#include "tests/support/oracle.h"

#define DRIVE_TEST(function) TEST_AFTER(set_up_drive_test, function)

// Of a whole text.
enum {
    CHUNKS = 10,
    LENGTH = CHUNKS * SMALL_CHUNK_TOKENS
};

extern struct model *model;
extern struct rank *rank;
extern struct text *text; // about topic 0

int set_up_drive_test(void **state);
struct text *text_about(uint32_t topic);
struct text *front_of_text(uint32_t chunk_count);

// As an engine does that has the front already. It does not wait for room.
void store_text_after(uint32_t chunk_count);

// One that heeds world.faults.
void start_faulty_store(void);
void restart(void);
kvf_status flush(void);

// A file of the first drive.
struct path drive_file(const char *name);

#endif
