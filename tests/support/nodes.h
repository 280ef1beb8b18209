// A cluster of real stores on loopback. One node at a time is the harness's store.
#ifndef KVFERRY_TESTS_SUPPORT_NODES_H
#define KVFERRY_TESTS_SUPPORT_NODES_H

#include "tests/support/oracle.h"

enum {
    MAX_TEST_NODES = 4,
    NODE_ADDRESS_BYTES = 64
};

struct node {
    kvf_client *client;
    pid_t store;
    bool is_spare; // set it before the start: its client then takes no pool
    char address[NODE_ADDRESS_BYTES];
    struct path socket;
    struct path disk;
};

extern struct node nodes[MAX_TEST_NODES];

// Makes a node world.store and world.client.
void enter_node(size_t index);

// Enters a node and starts it, on the address that it had before, if any. Its peers are the nodes
// that have ever been started. Unless the flags say otherwise, it waits for them as long as a test.
void start_node(size_t index, const char *const *flags);

// Starts nodes with the same flags, and waits until each is linked to all the others.
void start_nodes(size_t count, const char *const *flags);
void await_peers(size_t index, uint64_t count);

// Enters the node. The rank is freed when the test ends.
struct rank *rank_on(size_t index, const struct model *model, struct layout layout);

// Until a lookup on that node finds just this many tokens.
void await_match(size_t index, const struct text *text, uint32_t token_count);

// The teardown for a test with nodes. Nothing may be left pinned on any.
int tear_down_nodes(void **state);
#define NODES_TEST(function)                                                                       \
    cmocka_unit_test_setup_teardown(function, set_up_world, tear_down_nodes)

// The test's state is the transport's name.
#define ON_TRANSPORT(function, name)                                                               \
    ((struct CMUnitTest){#function " over " name, function, set_up_world, tear_down_nodes, name})
#define ON_BOTH_TRANSPORTS(function)                                                               \
    ON_TRANSPORT(function, "ucx"), ON_TRANSPORT(function, "libfabric")

#endif
