// What comes over a link's TCP connection: the hello, the proof and the frames. An input is a byte
// of choices, and then that stream. The back end only checks what it is given, so that no address
// in an offer is ever dialled.
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "base/private_fd.h"
#include "tests/fuzz/support/script.h"
#include "tests/support/wrap.h"
#include "transport/bulk.h"

// support/network.c has taken their names.
UNWRAP(transport_read);
UNWRAP(transport_next_event);

enum choice {
    CALLS = 1,
    KNOWS_KEY = 2, // the proof is made for it, and is not in the stream
    ONE_SIDED = 4,
    TWO_RAILS = 8,
    POLLS = 16,
    TURNS = 32,
    IS_KEY_FILE = 128, // and no stream
};

enum {
    OWN_NODE = 1,
    PIECE_BYTES = 96, // of the stream, at a time
};

static uint8_t choices;
static uint8_t memory[4096];

static kvf_status open_channel(struct rail *rail, struct channel **channel,
                               struct channel_facts *facts)
{
    *facts =
        (struct channel_facts){.contact = {"address", sizeof "address", "key", sizeof "key", 0},
                               .pace = choices & TURNS   ? PACE_TURNS
                                       : choices & POLLS ? PACE_POLLS
                                                         : PACE_WAKES,
                               .wait_fd = -1,
                               .is_one_sided = choices & ONE_SIDED,
                               .max_slice_bytes = 512,
                               .window_bytes = 1024};
    *channel = malloc(1);
    return KVF_OK;
}

// Copying shows a sanitizer all that a library might read.
static kvf_status join(struct channel *channel, const struct channel_contact *peer)
{
    free(text_of((struct input){peer->address, peer->address_bytes}));
    free(text_of((struct input){peer->key, peer->key_bytes}));
    return KVF_OK;
}

static kvf_status serve(struct channel *channel, const struct slice *slice)
{
    ASSERT(slice->local >= memory && slice->local <= memory + sizeof memory &&
           slice->size_bytes <= (size_t)(memory + sizeof memory - slice->local));
    return KVF_OK;
}

static kvf_status read_slice(struct channel *channel, struct slice *slice)
{
    ASSERT(slice->size_bytes > 0);
    slice->is_done = true;
    return serve(channel, slice);
}

static kvf_status progress(struct channel *channel)
{
    return KVF_OK;
}

static void close_channel(struct channel *channel)
{
    free(channel);
}

static const struct backend backend = {.open_channel = open_channel,
                                       .join = join,
                                       .read = read_slice,
                                       .serve = serve,
                                       .progress = progress,
                                       .close_channel = close_channel};

static struct hello hello_of(uint64_t node_id)
{
    return (struct hello){HELLO_MAGIC,      {FRAMES_VERSION, FRAMES_VERSION}, {1, 1}, node_id, true,
                          .backend = "ucx", .address = "127.0.0.1:1"};
}

static void set_up(struct transport *transport)
{
    int wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    *transport =
        (struct transport){.hello = hello_of(OWN_NODE),
                           .memory = memory,
                           .memory_bytes = sizeof memory,
                           .owner_wakeup_fd = wakeup_fd,
                           .wakeup_fd = wakeup_fd,
                           .lock = PTHREAD_MUTEX_INITIALIZER,
                           .rails = {"ucx", &backend, .cards.count = choices & TWO_RAILS ? 2 : 1},
                           .keys = {{{{1}}}, 1},
                           .events = event_base_new()};
    transport->rails.cards.items[0] = transport->rails.cards.items[1] =
        (struct card){CARD_TCP, "lo"};
    STAILQ_INIT(&transport->notices);
}

// As the transport's thread would, without ever dialling.
static struct link *start_link(struct transport *transport, int fd)
{
    link_add(transport, "the peer", fd);
    struct link *link = LIST_FIRST(&transport->known);
    link->is_incoming = !(choices & CALLS);
    link->too_late = evtimer_new(transport->events, NULL, NULL);
    link_check(link, link_begin(link));
    return link;
}

static void feed(struct link *link, int fd, struct input *stream, size_t most_bytes)
{
    uint8_t piece[sizeof(struct hello)];
    size_t size = MIN(most_bytes, stream->size);
    take_bytes(stream, piece, size);
    ASSERT(send(fd, piece, size, 0) == (ssize_t)size);
    while (!link->has_failed && recv(link->fd, piece, 1, MSG_PEEK) > 0) {
        link_check(link, conversation_continue(link));
    }
    if (!link->has_failed && link->stage == LINK_UP) {
        STAILQ_CONCAT(&link->reads, &link->submitted);
        kvf_status status = bulk_work(link);
        link_check(link, status == KVF_PENDING ? KVF_OK : status);
    }
}

static void converse(struct link *link, int fd, struct input stream)
{
    feed(link, fd, &stream, sizeof(struct hello));
    if ((choices & KNOWS_KEY) && link->stage == LINK_AWAITS_PROOF) {
        struct handshake theirs = {link->is_incoming, link->handshake.theirs,
                                   .theirs = link->handshake.ours};
        struct proof proof;
        ASSERT(handshake_prove(&theirs, &link->transport->keys, &proof) == KVF_OK);
        feed(link, fd, &(struct input){(const uint8_t *)&proof, sizeof proof}, sizeof proof);
    }
    while (stream.size > 0 && !link->has_failed) {
        feed(link, fd, &stream, PIECE_BYTES);
    }
    ASSERT((choices & KNOWS_KEY) || link->stage <= LINK_AWAITS_PROOF);
}

static bool read_key_file(struct input input)
{
    write_scratch_file("keys", input);
    struct cluster_keys keys = {0};
    bool is_sound = is_accepted(keys_read(scratch_path("keys").text, &keys));
    ASSERT(is_sound == (keys.count > 0) && keys.count <= MAX_KEYS);
    return is_sound;
}

static bool run(struct input input)
{
    choices = take_byte(&input);
    if (choices & IS_KEY_FILE) {
        return read_key_file(input);
    }
    struct transport transport;
    int fds[2];
    set_up(&transport);
    ASSERT(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, fds) == 0);
    struct link *link = start_link(&transport, fds[0]);
    struct transport_piece pieces[] = {{0, 8, 2000}, {3000, 4000, 96}};
    ASSERT(real_transport_read(&transport, link->id, pieces, COUNT_OF(pieces), 1) == KVF_OK);
    converse(link, fds[1], input);
    bool is_up = link->stage == LINK_UP && !link->has_failed;
    link_check(link, FAIL(KVF_CANCELLED, "the input has ended"));
    link_take_down(link);

    unsigned ended_count = 0;
    for (struct transport_event event; real_transport_next_event(&transport, &event);) {
        ended_count += event.kind == TRANSPORT_READ_ENDED;
        ASSERT(!event.address || strlen(event.address) < TRANSPORT_ADDRESS_BYTES);
        ASSERT(!event.text || !strpbrk(event.text, "\r\n"));
        free(text_of((struct input){event.message, event.message_bytes}));
    }
    ASSERT(ended_count == 1);
    event_base_free(transport.events);
    close_fd(&transport.wakeup_fd);
    close_fd(&fds[1]);
    return is_up;
}

static struct buffer begin_stream(uint8_t chosen, uint64_t node_id)
{
    struct buffer stream = {0};
    struct hello hello = hello_of(node_id);
    BUFFER_PUSH(&stream, chosen);
    BUFFER_PUSH(&stream, hello);
    uint32_t rail_count = node_id == OWN_NODE ? 0 : chosen & TWO_RAILS ? 2 : 1;
    if (rail_count > 0) {
        APPEND(&stream, struct link_frame, rail_count * (sizeof(struct offer) + 8), FRAME_OFFER);
    }
    for (uint32_t i = 0; i < rail_count; i++) {
        APPEND(&stream, struct offer, 0, sizeof memory, 256, 5, 3, CARD_TCP,
               chosen & POLLS ? PACE_POLLS : PACE_WAKES, (chosen & ONE_SIDED) != 0);
        buffer_append(&stream, "placekey", 8);
    }
    APPEND(&stream, struct link_frame, 0, FRAME_READY);
    APPEND(&stream, struct link_frame, 3, FRAME_MESSAGE);
    buffer_append(&stream, "abc", 3);
    return stream;
}

static void sow(void)
{
    static const uint8_t variants[] = {CALLS, CALLS | ONE_SIDED | TWO_RAILS | POLLS, CALLS | TURNS};
    struct buffer stream;
    for (size_t i = 0; i < COUNT_OF(variants); i++) {
        stream = begin_stream(KNOWS_KEY | variants[i], 2);
        seed_buffer(ACCEPTED, &stream);
    }
    stream = begin_stream(KNOWS_KEY | TWO_RAILS, 2);
    APPEND(&stream, struct link_frame, sizeof(struct want), FRAME_WANT);
    APPEND(&stream, struct want, 1, 0, 96, 4000);
    APPEND(&stream, struct link_frame, 0, FRAME_POLL);
    seed_buffer(ACCEPTED, &stream);
    stream = begin_stream(KNOWS_KEY | TURNS, 2);
    APPEND(&stream, struct link_frame, 0, FRAME_TURN);
    APPEND(&stream, struct link_frame, 3, FRAME_REFUSAL);
    buffer_append(&stream, "no\n", 3);
    seed_buffer(REFUSED, &stream);
    stream = begin_stream(KNOWS_KEY, OWN_NODE);
    seed_buffer(ACCEPTED, &stream);
    stream = begin_stream(0, 2);
    seed_buffer(REFUSED, &stream);
    SEED(ACCEPTED,
         "\x80 the first key, of enough characters\r\n\nand a second one, just as long as it\t");
}

const struct fuzz_target link_target = {"link", run, sow, .takes_json = false};
