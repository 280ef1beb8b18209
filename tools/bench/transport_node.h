// One end of the suite "transport": a transport, its memory, and what it does as peer or reader.
#ifndef KVFERRY_TOOLS_BENCH_TRANSPORT_NODE_H
#define KVFERRY_TOOLS_BENCH_TRANSPORT_NODE_H

#include "base/files.h"
#include "transport/transport.h"

struct bench_node {
    struct transport_params params; // the caller's to fill, but for the versions and `wakeup_fd`
    struct transport *transport;
    link_id link;
    struct path lane;
};

// Close it even if this fails.
kvf_status bench_node_open(struct bench_node *node);
void bench_node_close(struct bench_node *node);

// Echoes messages until `stop_fd` is readable or closed; with -1, for ever.
void bench_node_serve(struct bench_node *node, int stop_fd);

kvf_status bench_node_connect(struct bench_node *node, const char *address);

struct read_shape {
    uint64_t piece_bytes;
    bool reuses_buffer; // every piece is the first, as in the libraries' own benchmarks
};

// Reads as many bytes as its memory has, to the same places, in pieces that cannot be merged.
kvf_status bench_node_read(struct bench_node *node, struct read_shape shape, double *seconds);
kvf_status bench_node_echo(struct bench_node *node, double *seconds);

#endif
