/*
 * kvferry: keeps the KV cache that a model has computed, and brings it back.
 *
 * A load gives exactly the bytes that were stored under that identity, or fails. The usual path:
 *
 *   kvf_namespace_create   what the KV means: weights, config, dtype, layers
 *   kvf_client_open        a connection to the node's store
 *   kvf_pages_register     where this process keeps its KV, by strides
 *   kvf_prompt_create      one per request; append its tokens
 *   kvf_lookup, kvf_load   how much of the prompt is held, and bring it into pages
 *   kvf_store              keep what was computed
 *   kvf_give, kvf_take     hand a prompt from an engine that prefills to one that decodes
 *
 * Conventions
 *   - A structure that begins with `size` can grow; the others are fixed. Zero it and set `size`
 *     to its sizeof, as KVF_INIT does; a zero field means the default. Arrays of them are walked
 *     by that size. A field or flag that is set, and too new for the library, is KVF_UNSUPPORTED.
 *   - A later release may add statuses: take one that you do not know as a failure.
 *   - The library copies what it needs from arguments before a call returns, prompts and block
 *     tables included. Only the memory of registered pages and a log handler's context must last.
 *   - The functions that free or close take NULL.
 *   - Any thread may call any function, except that a prompt belongs to one thread at a time and
 *     nothing may use an object while it is being freed. Objects do not survive fork().
 *   - Token ranges are half-open and count from the start of the prompt.
 */
#ifndef KVFERRY_H
#define KVFERRY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KVF_API __attribute__((visibility("default")))

/* kvf_prompt_params params = KVF_INIT(kvf_prompt_params, .salt = "team-a"); */
#define KVF_INIT(type, ...) ((type){.size = sizeof(type), __VA_ARGS__})

enum {
    KVF_DIGEST_BYTES = 32,
    KVF_MAX_CHUNK_TOKENS = 256,
    KVF_MAX_PARTS = 4,
    KVF_NO_BLOCK = -1,
    KVF_NODE_BYTES = 272,
};

/* ---- Status and logging ---------------------------------------------------------------------- */

typedef enum kvf_status {
    KVF_OK = 0,
    KVF_PENDING = 1,       /* the operation has not ended */
    KVF_MISS = 2,          /* the store does not hold it */
    KVF_BUSY = 3,          /* no room at present, or another process holds the resource */
    KVF_CORRUPT = 4,       /* a checksum failed; the store has dropped the chunk */
    KVF_TIMEOUT = 5,       /* the deadline passed */
    KVF_CANCELLED = 6,     /* by kvf_op_cancel */
    KVF_UNAVAILABLE = 7,   /* no store is connected */
    KVF_PURGED = 8,        /* a purge overtook this store */
    KVF_INVALID = 9,       /* a wrong argument */
    KVF_UNSUPPORTED = 10,  /* a version or a device that this build does not handle */
    KVF_NO_MEMORY = 11,    /* an allocation failed */
    KVF_IO_ERROR = 12,     /* a file, a disk or a socket failed */
    KVF_DEVICE_ERROR = 13, /* CUDA failed */
} kvf_status;

typedef enum kvf_log_level {
    KVF_LOG_DEBUG = 0,
    KVF_LOG_INFO = 1,
    KVF_LOG_WARNING = 2,
    KVF_LOG_ERROR = 3,
} kvf_log_level;

/* Called from any thread, the library's own included. It must not call the library. */
typedef void (*kvf_log_handler)(void *context, kvf_log_level level, const char *line);

/* The library's version, as "major.minor.patch". */
KVF_API const char *kvf_version(void);

/* A lower-case word for the status, such as "miss". */
KVF_API const char *kvf_status_name(kvf_status status);

/* Why this thread's last failed call failed. Valid until the thread's next call. */
KVF_API const char *kvf_last_error(void);

/*
 * Sends log lines to `handler`; NULL restores standard error. KVFERRY_LOG_LEVEL filters them. While
 * a client is open, the handler that this replaces may still be called just after it returns.
 */
KVF_API void kvf_log_set_handler(kvf_log_handler handler, void *context);

/* ---- Identity -------------------------------------------------------------------------------- */

typedef struct kvf_digest {
    uint8_t bytes[KVF_DIGEST_BYTES];
} kvf_digest;

/*
 * Fingerprints every byte of the weight files in a checkpoint folder, or of one file. Hashes are
 * cached under $XDG_CACHE_HOME/kvferry, and files of the Hugging Face cache are not read, since
 * they are named by their hash. Weights that differ from their files need a digest of your own.
 */
KVF_API kvf_status kvf_fingerprint(const char *checkpoint_path, kvf_digest *fingerprint);

typedef enum kvf_attention {
    KVF_ATTENTION_FULL = 0,    /* needs every earlier token */
    KVF_ATTENTION_SLIDING = 1, /* needs the `window_tokens` - 1 tokens before a position */
    KVF_ATTENTION_STATE = 2,   /* needs one snapshot taken at that position (Mamba) */
} kvf_attention;

/*
 * One layer's cache in the whole model, however ranks share it out. An *entry* is what one head
 * keeps for one token: K then V, or MLA's latent then its RoPE part, then any scales of that token.
 * A state layer has a "head" per tensor-parallel rank, whose entry is the rank's whole snapshot.
 */
typedef struct kvf_layer_spec {
    size_t size;
    kvf_attention attention;
    uint32_t window_tokens; /* sliding layers only */
    uint32_t head_count;    /* KV heads; 1 for MLA */
    uint32_t entry_bytes;   /* at most 64 KiB; for a state layer, 256 MiB */
    float key_scale;        /* static fp8 scales; 0 is taken as 1 */
    float value_scale;
} kvf_layer_spec;

/* Everything but `name` is part of the identity: a difference in any of it is a miss. */
typedef struct kvf_namespace_params {
    size_t size;
    const char *name;       /* shown by `kvferry stat` */
    kvf_digest fingerprint; /* of the weights; required */
    /*
     * A JSON object: the checkpoint's config.json with your overrides applied, and any other
     * setting that changes KV. Keys known not to affect KV are ignored, and the RoPE settings of
     * transformers 4 and 5 are equal.
     */
    const char *config_json;
    const char *dtype;            /* "bfloat16", "float16", "float32", "fp8_e4m3", "fp8_e5m2",
                                     or "fp8_ds_mla" for MLA's 656-byte entries */
    const kvf_layer_spec *layers; /* the layers that keep a cache, in model order */
    uint32_t layer_count;
    uint32_t chunk_tokens; /* the unit of storage; at most, and by default, 256 */
    /*
     * Names the byte order of pages that cannot be read by head or by token; required with state
     * layers. If attention pages are opaque too, describe each rank as one head and a page as
     * `opaque_block_tokens` equal entries: transfers then take whole pages only.
     */
    const char *opaque_layout;
    uint32_t opaque_block_tokens;
} kvf_namespace_params;

/* Immutable, and needs no store. Prompts and pages keep it alive, so it may be freed at once. */
typedef struct kvf_namespace kvf_namespace;

KVF_API kvf_status kvf_namespace_create(const kvf_namespace_params *params, kvf_namespace **space);
KVF_API void kvf_namespace_id(const kvf_namespace *space, kvf_digest *id);
KVF_API void kvf_namespace_free(kvf_namespace *space);

/* Prompts share KV only if all of these are equal. */
typedef struct kvf_prompt_params {
    size_t size;
    const char *tenant;  /* the unit of `purge --tenant` */
    const char *salt;    /* a request's cache salt */
    const void *adapter; /* a hash of the LoRA's content, never its name */
    size_t adapter_bytes;
} kvf_prompt_params;

/*
 * A growing run of tokens, and the chain of keys that names their KV. One that could not grow for
 * lack of memory never gives a key again.
 */
typedef struct kvf_prompt kvf_prompt;

/* `params` may be NULL. */
KVF_API kvf_status kvf_prompt_create(kvf_namespace *space, const kvf_prompt_params *params,
                                     kvf_prompt **prompt);
KVF_API kvf_status kvf_prompt_append(kvf_prompt *prompt, const uint32_t *tokens, size_t count);

/*
 * Declares that `token_count` tokens from `first_token` stand for content that their ids do not
 * show, such as an image or embeddings. `content` is that content or a hash of it. Order is free.
 */
KVF_API kvf_status kvf_prompt_add_extra(kvf_prompt *prompt, uint32_t first_token,
                                        uint32_t token_count, const void *content,
                                        size_t content_bytes);

/*
 * For an engine that hashes tokens itself: appends a whole chunk for each of its keys, in place of
 * tokens and extras. A key must cover all that the chunk's KV depends on, every earlier token too.
 * It names the same chunk wherever it stands in a prompt, so a prompt may begin in mid-sequence.
 * Such a prompt has no tails: a store, a hold and a load's `stored_tokens` end where a chunk does.
 *
 * A chunk outlives those that are first stored after it in a prompt, so keep to the sequence's
 * order. To go on from an earlier store, begin with its last key and store from the second chunk.
 */
KVF_API kvf_status kvf_prompt_append_keys(kvf_prompt *prompt, const kvf_digest *keys, size_t count);
KVF_API uint32_t kvf_prompt_length(const kvf_prompt *prompt);

/* The key of the chunk that ends at `end_token`. With 0, the root of the chain. */
KVF_API kvf_status kvf_prompt_key(kvf_prompt *prompt, uint32_t end_token, kvf_digest *key);
KVF_API void kvf_prompt_free(kvf_prompt *prompt);

/* ---- Clients --------------------------------------------------------------------------------- */

enum {
    /* Maps no memory, and can neither load nor store: for schedulers and tools. */
    KVF_CLIENT_LOOKUP_ONLY = 1 << 0,
    /* Hosts the store on a thread whenever no other process serves the socket. */
    KVF_CLIENT_EMBED = 1 << 1,
    /* Fails to open when no store answers, where the default is to miss until one does. */
    KVF_CLIENT_REQUIRE_STORE = 1 << 2,
    /* Hears when chunks are lost or change their tier: see kvf_client_next_change. */
    KVF_CLIENT_WATCH = 1 << 3,
};

typedef struct kvf_client_params {
    size_t size;
    const char *socket_path; /* default: $KVFERRY_SOCKET */
    /* With KVF_CLIENT_EMBED, flags of `kvferry store` ending in NULL: {"--ram", "8GiB", NULL}. */
    const char *const *store_flags;
    uint32_t flags;
    uint32_t host_threads;  /* that copy host pages; default: the processors, up to 8 */
    uint64_t staging_bytes; /* of device memory on each GPU in use; default 272 MiB */
} kvf_client_params;

/* A connection to one store. It reconnects by itself when the store restarts. */
typedef struct kvf_client kvf_client;

/* With KVF_CLIENT_EMBED it waits up to a minute for a store that is starting or stopping. */
KVF_API kvf_status kvf_client_open(const kvf_client_params *params, kvf_client **client);
KVF_API bool kvf_client_connected(kvf_client *client);

/*
 * Waits until a store is connected and its RAM is pinned for the pages registered so far.
 * Transfers work before that, more slowly. Here, and for a flush or a stat, `timeout_ms` has no
 * default: 0 does not wait.
 */
KVF_API kvf_status kvf_client_wait_ready(kvf_client *client, uint32_t timeout_ms);

/*
 * Waits until what was stored before the call is durable on disk, if there is a disk tier. The disk
 * may decline chunks that were stored without KVF_TRANSFER_WAIT_FOR_ROOM. As with fsync, a client
 * hears of a failed write once.
 */
KVF_API kvf_status kvf_client_flush(kvf_client *client, uint32_t timeout_ms);

/* The store's state as a JSON object, as `kvferry stat --json` prints it. free() the text. */
KVF_API kvf_status kvf_client_stat(kvf_client *client, uint32_t timeout_ms, char **json);

typedef enum kvf_tier {
    KVF_TIER_NONE = 0, /* the chunk, or one of its groups, is gone */
    KVF_TIER_RAM = 1,
    KVF_TIER_DISK = 2,
} kvf_tier;

typedef struct kvf_change {
    size_t size;
    kvf_digest key; /* as kvf_prompt_key gives it */
    kvf_tier tier;  /* the slowest that a load of it now needs */
} kvf_change;

/*
 * Takes the oldest change to a chunk of any namespace, for those who tell a router what is held.
 * A new chunk is no change. It never waits: KVF_PENDING says that there is none. KVF_MISS says,
 * once, that changes went unheard and any chunk may be gone: the store was lost, or more than
 * 65,536 were waiting.
 */
KVF_API kvf_status kvf_client_next_change(kvf_client *client, kvf_change *change);

/* Set `all`, or `namespace_id`, or one or both of `tenant` and `salt`. */
typedef struct kvf_purge_params {
    size_t size;
    const kvf_digest *namespace_id;
    const char *tenant; /* alone: all of that tenant's chunks */
    const char *salt;   /* the chunks with this salt and `tenant`, in every namespace */
    bool all;
    bool local; /* leave the other nodes of a cluster alone, whose copies can then be hit */
    uint32_t timeout_ms; /* default 60 s */
    /*
     * If not NULL, receives the addresses of the nodes that did not confirm the purge, or NULL if
     * all did; free() the text. Such a node carries it out before it next hands anything to
     * another.
     */
    char **missed_nodes;
} kvf_purge_params;

/*
 * Removes chunks from every tier and node, those of stores still in flight included. After KVF_OK
 * they stay gone across restarts. `chunk_count`, if not NULL, receives how many there were.
 */
KVF_API kvf_status kvf_client_purge(kvf_client *client, const kvf_purge_params *params,
                                    uint64_t *chunk_count);

/*
 * Rises with every purge of this client's store, by any client or node, before that is answered.
 * An engine that keeps KV of its own compares it to know when to stop reusing that. It asks the
 * store nothing, and never falls. A lookup-only client always gets 0.
 */
KVF_API uint64_t kvf_client_purge_mark(kvf_client *client);

/*
 * Free the client's hand-offs, operations and pages first. An embedded store serves its leases,
 * flushes and stops, and another client that has KVF_CLIENT_EMBED takes over.
 */
KVF_API void kvf_client_close(kvf_client *client);

/* ---- Pages ----------------------------------------------------------------------------------- */

/*
 * A contiguous piece of every entry of a layer, such as its K. For a token in a block it lies at
 *   base + block * block_stride + token * token_stride + (head - first_head) * head_stride.
 * All in bytes. Multiples of 16 throughout are fastest.
 */
typedef struct kvf_part {
    void *base;
    uint64_t extent_bytes; /* how much memory lies behind `base` */
    uint64_t block_stride;
    uint64_t token_stride;
    uint64_t head_stride;
    uint64_t entry_bytes;
} kvf_part;

typedef struct kvf_layer_pages {
    size_t size;
    uint32_t layer;      /* index in the namespace's layers */
    uint32_t table;      /* which of a transfer's block tables addresses this layer */
    uint32_t first_head; /* the heads that this rank owns: see kvf_rank_heads */
    uint32_t head_count;
    uint32_t block_count;
    uint32_t block_tokens; /* 1 for a state layer */
    uint32_t part_count;
    kvf_part parts[KVF_MAX_PARTS]; /* in order, they make up an entry */
} kvf_layer_pages;

typedef enum kvf_memory {
    KVF_MEMORY_HOST = 0,
    KVF_MEMORY_CUDA = 1, /* the GPU is found from the pointers */
} kvf_memory;

typedef struct kvf_pages_params {
    size_t size;
    const kvf_layer_pages *layers; /* this rank's layers: an unbroken run, in order */
    uint32_t layer_count;
    kvf_memory memory;
} kvf_pages_params;

/*
 * A rank's paged KV. The memory stays yours, and must outlive this object. It serves the prompts
 * of any namespace that has the same dtype, chunk length and layers as `space`.
 */
typedef struct kvf_pages kvf_pages;

/* The heads of a rank. With more ranks than heads, rank r holds head r / (ranks / heads). */
KVF_API kvf_status kvf_rank_heads(uint32_t model_head_count, uint32_t rank_count, uint32_t rank,
                                  uint32_t *first_head, uint32_t *head_count);
KVF_API kvf_status kvf_pages_register(kvf_client *client, kvf_namespace *space,
                                      const kvf_pages_params *params, kvf_pages **pages);

/* Cancels the transfers on these pages and waits until none can touch them. It frees no kvf_op. */
KVF_API void kvf_pages_free(kvf_pages *pages);

/* ---- Lookups and holds ----------------------------------------------------------------------- */

enum {
    /* Asks this node alone, and so never waits for the network. */
    KVF_LOOKUP_LOCAL = 1 << 0,
};

typedef struct kvf_lookup_params {
    size_t size;
    uint32_t spare_tokens;   /* leave at least this many of the prompt's last tokens unmatched */
    uint32_t token_multiple; /* match a multiple of this, such as your block size */
    uint32_t timeout_ms;     /* default 250 */
    uint32_t flags;
} kvf_lookup_params;

typedef struct kvf_match {
    size_t size;
    uint32_t tokens;        /* the longest prefix that every layer and head can serve */
    uint32_t stored_tokens; /* where the chunk that holds its last token ends; pass it to a load */
    uint32_t ram_tokens;    /* how many of `tokens` are in this node's RAM */
    uint32_t peer_tokens;   /* how many must come from another node; the rest are on disk */
    uint32_t ram_prefix_tokens; /* how many of the first are all in RAM */
    uint32_t fetch_ms;  /* to bring the others there, at the rates last measured; 0 if unknown */
    bool peers_unasked; /* without KVF_LOOKUP_LOCAL there might be more, after a miss too */
} kvf_match;

/*
 * Finds the longest prefix held, and has no side effect: it may be gone by the time of the load.
 * Returns KVF_OK for a hit. With any other status the match has no tokens, so the caller can just
 * go on. `params` may be NULL.
 */
KVF_API kvf_status kvf_lookup(kvf_client *client, kvf_prompt *prompt,
                              const kvf_lookup_params *params, kvf_match *match);

typedef struct kvf_prefetch_params {
    size_t size;
    uint32_t first_token;
    uint32_t end_token; /* a match's `stored_tokens`; default: the end of the last full chunk */
} kvf_prefetch_params;

/*
 * Asks the store to bring a prompt's chunks from its disk or its peers into RAM, for a load that
 * will come later. It returns at once and needs no lookup: the store goes as far as the first chunk
 * that it cannot get, while no load waits, and for up to half of its RAM. `params` may be NULL.
 */
KVF_API kvf_status kvf_prefetch(kvf_client *client, kvf_prompt *prompt,
                                const kvf_prefetch_params *params);

typedef struct kvf_hold_params {
    size_t size;
    uint64_t id;         /* yours to choose; not 0 */
    uint32_t end_token;  /* holds the chunks up to here: a match's `stored_tokens` */
    uint32_t timeout_ms; /* default 250 */
} kvf_hold_params;

/*
 * Keeps chunks, stored already or later, from eviction until this client closes or loses the store.
 * Holding an id again replaces that hold. After KVF_TIMEOUT there is no hold of that id.
 */
KVF_API kvf_status kvf_hold(kvf_client *client, kvf_prompt *prompt, const kvf_hold_params *params);

/* Ends this client's hold of that id. It does not wait for the store. */
KVF_API void kvf_unhold(kvf_client *client, uint64_t id);

/* ---- Transfers ------------------------------------------------------------------------------- */

/*
 * Entry i is the block of the prompt's tokens from i * block_tokens.
 *
 * A load fills every block that its tables name, or fails. For sliding layers a lookup vouches only
 * for the window, so give KVF_NO_BLOCK behind it, in the load and in later stores of those pages.
 * A store passes over the sliding layers of a chunk that lacks a block: for a hit, keep their
 * blocks back to the start of the chunk in which the window begins.
 *
 * The table of state layers has one entry, the snapshot at `end_token`. KVF_NO_BLOCK says that a
 * store has none, or that a load ends before the match does.
 */
typedef struct kvf_block_table {
    const int32_t *blocks;
    size_t count;
} kvf_block_table;

enum {
    /* The pages are ready now: do not wait for the work queued on `stream`. */
    KVF_TRANSFER_UNORDERED = 1 << 0,
    /* A store waits for the disk to make room, where the default is to drop the oldest chunks. */
    KVF_TRANSFER_WAIT_FOR_ROOM = 1 << 1,
    /*
     * A load brings the first layers of all its tokens first: see kvf_op_wait_layer. It suits what
     * is in RAM. A disk or a peer gives all layers at once, so there the first comes no sooner.
     */
    KVF_TRANSFER_BY_LAYER = 1 << 2,
    /* The same request has used these tokens before: they count as no hit, and as no reuse. */
    KVF_TRANSFER_AGAIN = 1 << 3,
};

typedef struct kvf_transfer_params {
    size_t size;
    kvf_prompt *prompt;
    const kvf_block_table *tables;
    uint32_t table_count;
    /*
     * A load writes these tokens and no others. A store takes the chunks that they fall in: it
     * rounds `first_token` down to the start of one, and if it ends inside one, stores that tail.
     */
    uint32_t first_token;
    uint32_t end_token;
    uint32_t stored_tokens; /* loads: from the match; default `end_token` */
    uint32_t first_layer;   /* loads: a range of the namespace's layers */
    uint32_t layer_count;   /* default: all from `first_layer` */
    void *stream;           /* the transfer follows the work now queued on this cudaStream_t */
    uint32_t timeout_ms;    /* default 30 s */
    uint32_t flags;
} kvf_transfer_params;

/*
 * A transfer in flight. It *ends* exactly once, by its deadline at the latest. Its pages are
 * *released* when no copy can touch them any more, which after a cancel or a timeout may be later.
 * Until then do not reuse them, nor write to those being stored.
 */
typedef struct kvf_op kvf_op;

/*
 * These return at once, and fail only for a wrong argument or lack of memory: all else is the
 * operation's result. A store skips what is already there. After a load ends with KVF_OK its bytes
 * are verified and visible to every stream. Bytes that fail their checksum never stay in the pages:
 * they are zeroed, or were not written.
 */
KVF_API kvf_status kvf_store(kvf_pages *pages, const kvf_transfer_params *params, kvf_op **op);
KVF_API kvf_status kvf_load(kvf_pages *pages, const kvf_transfer_params *params, kvf_op **op);

/* The result, or KVF_PENDING. */
KVF_API kvf_status kvf_op_poll(kvf_op *op);

/* Waits for the end, and returns the result. */
KVF_API kvf_status kvf_op_wait(kvf_op *op);

/*
 * The token up to which the transfer is known to be complete: `end_token` after KVF_OK. A load of
 * sliding or state layers, or by layer, is all or nothing, so until then it reports `first_token`.
 */
KVF_API uint32_t kvf_op_done_token(kvf_op *op);

/*
 * A load has brought and verified all that it has of the namespace's layers below this one, and
 * will not touch them again, however it ends. Any stream may use them.
 */
KVF_API uint32_t kvf_op_done_layer(kvf_op *op);

/*
 * Waits until that holds for `layer`, and returns KVF_OK; or the load's result, if it fails before.
 * With a `timeout_ms` other than 0 it may return KVF_PENDING, and the load goes on.
 */
KVF_API kvf_status kvf_op_wait_layer(kvf_op *op, uint32_t layer, uint32_t timeout_ms);

/* Ends the operation now, unless it has ended. */
KVF_API void kvf_op_cancel(kvf_op *op);
KVF_API bool kvf_op_released(kvf_op *op);

/* Cancels, and waits until the pages are released. It does not block once they are. */
KVF_API void kvf_op_free(kvf_op *op);

/* ---- Hand-offs ------------------------------------------------------------------------------- */

/*
 * A prompt's KV on its way from the engine that prefills it to the one that decodes. One client of
 * each engine takes part, which may be lookup-only. The KV itself moves by ordinary stores and
 * loads.
 *
 *   to prefill: kvf_give, and wait for KVF_OK; compute and store; kvf_handoff_finish. Tell the
 *               other engine the id and the state's `node`.
 *   to decode:  kvf_take, which brings the chunks to this node as they are stored. Look up and load
 *               once it has ended, however it did, or as the state's `tokens` grow. Compute the
 *               rest.
 */
typedef struct kvf_handoff kvf_handoff;

enum {
    /*
     * The take may come before the give; without this, an unknown id is KVF_MISS. While the giver
     * has its lease and is at work, it waits 10 times as long for the next chunk.
     */
    KVF_HANDOFF_EARLY = 1 << 0,
    /* The give is KVF_BUSY if it would have to wait for room. */
    KVF_HANDOFF_NO_WAIT = 1 << 1,
};

typedef struct kvf_handoff_params {
    size_t size;
    uint64_t id; /* random, not 0, and never used again */
    kvf_prompt *prompt;
    uint32_t end_token; /* where the giver's last store ends; default: the prompt's end */
    /*
     * Default 30 s. How long a give waits for its lease, and then that lease for a take; how long
     * a take waits for the next chunk.
     */
    uint32_t timeout_ms;
    const char *node; /* takes: the giver's. Any but this node or a peer is KVF_UNAVAILABLE */
    uint32_t flags;
} kvf_handoff_params;

typedef struct kvf_handoff_state {
    size_t size;
    uint32_t tokens;           /* takes: this node holds the prompt up to here */
    uint32_t peer_tokens;      /* how many it has fetched for that */
    char node[KVF_NODE_BYTES]; /* this node's name, HOST:PORT; empty until the store has answered */
} kvf_handoff_state;

/*
 * These return at once, and fail only for a wrong argument or lack of memory. A give ends when it
 * has a lease, which waits for room in the store's --handoff-ram. A take ends when all chunks are
 * here, which they may be already, and that ends the lease. They stay until the take is freed.
 */
KVF_API kvf_status kvf_give(kvf_client *client, const kvf_handoff_params *params,
                            kvf_handoff **handoff);
KVF_API kvf_status kvf_take(kvf_client *client, const kvf_handoff_params *params,
                            kvf_handoff **handoff);

/* The result, or KVF_PENDING. `state` may be NULL. */
KVF_API kvf_status kvf_handoff_poll(kvf_handoff *handoff, kvf_handoff_state *state);

/* Waits for the end, and returns the result. */
KVF_API kvf_status kvf_handoff_wait(kvf_handoff *handoff);

/* A giver's stores have ended. Its lease now outlives the hand-off and the client. */
KVF_API void kvf_handoff_finish(kvf_handoff *handoff);

/* Ends the lease, on whichever node it is, unless this is a finished give. It does not wait. */
KVF_API void kvf_handoff_free(kvf_handoff *handoff);

#ifdef __cplusplus
}
#endif

#endif
