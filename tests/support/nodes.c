#include "tests/support/nodes.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "tools/commands/remote.h"

struct node nodes[MAX_TEST_NODES];
static struct node *entered;

void enter_node(size_t index)
{
    if (entered) {
        entered->store = world.store;
        entered->client = world.client;
    }
    entered = &nodes[index];
    entered->socket = path_format("%s/socket%zu", world.directory.text, index);
    entered->disk = path_format("%s/node%zu", world.directory.text, index);
    world.socket = entered->socket;
    world.store = entered->store;
    world.client = entered->client;
}

static void add_default(struct buffer *words, const char *flag, const char *value)
{
    for (size_t i = 0; i < BUFFER_COUNT(*words, flag); i++) {
        if (strcmp(((const char **)words->data)[i], flag) == 0) {
            return;
        }
    }
    BUFFER_PUSH(words, flag);
    BUFFER_PUSH(words, value);
}

void start_node(size_t index, const char *const *flags)
{
    setenv("UCX_NET_DEVICES", "lo", 1);
    setenv("FI_TCP_IFACE", "lo", 1);
    setenv("FI_PROVIDER", "net,tcp", 1); // looking for the others takes long
    enter_node(index);
    struct buffer peers = {0};
    struct buffer words = {0};
    for (size_t i = 0; i < MAX_TEST_NODES; i++) {
        buffer_printf(&peers, "%s,", nodes[i].address);
    }
    for (; *flags; flags++) {
        BUFFER_PUSH(&words, *flags);
    }
    add_default(&words, "--listen", *entered->address ? entered->address : "127.0.0.1:0");
    add_default(&words, "--peers", peers.data);
    add_default(&words, "--net-devices", "lo");
    add_default(&words, "--ram", "8MiB");
    add_default(&words, "--peer-timeout-ms", "60000");
    add_default(&words, "--peer-stall-ms", "60000");
    BUFFER_PUSH(&words, *flags);
    if (entered->is_spare && !world.client) {
        world.client = open_client(KVF_CLIENT_LOOKUP_ONLY);
    }
    start_store(words.data);
    buffer_free(&peers);
    buffer_free(&words);

    json_t *stat = NULL;
    assert_ok(remote_stat(world.client, &stat));
    snprintf(entered->address, sizeof entered->address, "%s",
             stat_text(json_object_get(stat, "cluster"), "address"));
    json_decref(stat);
}

void await_peers(size_t index, uint64_t count)
{
    enter_node(index);
    EVENTUALLY(stat_of("cluster", "peers_up") == count)
        ;
}

void start_nodes(size_t count, const char *const *flags)
{
    for (size_t i = 0; i < count; i++) {
        start_node(i, flags);
    }
    for (size_t i = 0; i < count; i++) {
        await_peers(i, count - 1);
    }
}

struct rank *rank_on(size_t index, const struct model *model, struct layout layout)
{
    enter_node(index);
    layout.client = world.client;
    return make_rank(model, layout);
}

void await_match(size_t index, const struct text *text, uint32_t token_count)
{
    enter_node(index);
    EVENTUALLY(held_tokens(text) == token_count)
        ;
}

int tear_down_nodes(void **state)
{
    int status = 0;
    for (size_t i = 0; i < MAX_TEST_NODES; i++) {
        enter_node(i);
        if (world.store > 0) {
            kill(world.store, SIGCONT);
            assert_nothing_is_pinned();
        }
    }
    for (size_t i = 0; i < MAX_TEST_NODES; i++) {
        enter_node(i);
        status |= world.store > 0 ? signal_store(SIGTERM) : 0;
    }
    entered = NULL;
    memset(nodes, 0, sizeof nodes);
    return tear_down_world(state) != 0 || status != 0 ? -1 : 0;
}
