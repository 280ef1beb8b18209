#include "transport/handshake.h"

#include <errno.h>
#include <sys/random.h>

#include <openssl/crypto.h>
#include <openssl/hmac.h>

#include "base/digest.h"
#include "base/files.h"
#include "base/status.h"

enum {
    MAX_KEY_FILE_BYTES = 4096
};

#define HOW_TO_MAKE_A_KEY "make one with `openssl rand -hex 32`"

static kvf_status parse_keys(const char *path, char *text, struct cluster_keys *keys)
{
    if (strlen(text) > MAX_KEY_FILE_BYTES) {
        return FAIL(KVF_INVALID, "the key file %s has more than %d bytes", path,
                    MAX_KEY_FILE_BYTES);
    }
    char *rest = NULL;
    for (char *line = strtok_r(text, "\r\n", &rest); line; line = strtok_r(NULL, "\r\n", &rest)) {
        line += strspn(line, " \t");
        size_t length = strlen(line);
        while (length > 0 && (line[length - 1] == ' ' || line[length - 1] == '\t')) {
            length--;
        }
        if (length == 0) {
            continue;
        }
        if (length < MIN_KEY_BYTES) {
            return FAIL(KVF_INVALID, "a key in %s has %zu characters, and needs %d: %s", path,
                        length, MIN_KEY_BYTES, HOW_TO_MAKE_A_KEY);
        }
        if (keys->count == MAX_KEYS) {
            return FAIL(KVF_INVALID, "%s has more than %d keys, one a line", path, MAX_KEYS);
        }
        struct hasher hasher = hasher_start_plain();
        hasher_add(&hasher, line, length);
        keys->items[keys->count++] = hasher_finish(&hasher);
    }
    return keys->count > 0 ? KVF_OK
                           : FAIL(KVF_INVALID, "%s holds no key: %s", path, HOW_TO_MAKE_A_KEY);
}

kvf_status keys_read(const char *path, struct cluster_keys *keys)
{
    char text[MAX_KEY_FILE_BYTES + 2];
    if (!read_text_file(path, text, sizeof text)) {
        return FAIL(KVF_IO_ERROR, "cannot read the key file %s: %s", path, error_text(errno));
    }
    struct cluster_keys parsed = {0};
    kvf_status status = parse_keys(path, text, &parsed);
    if (status == KVF_OK) {
        *keys = parsed;
    }
    explicit_bzero(text, sizeof text);
    explicit_bzero(&parsed, sizeof parsed);
    return status;
}

kvf_status fill_randomly(void *bytes, size_t size_bytes)
{
    if (getrandom(bytes, size_bytes, 0) != (ssize_t)size_bytes) {
        return FAIL(KVF_IO_ERROR, "cannot get random bytes: %s", error_text(errno));
    }
    return KVF_OK;
}

kvf_status handshake_check_hello(const struct handshake *handshake)
{
    const struct hello *hello = &handshake->theirs;
    if (memcmp(hello->magic, HELLO_MAGIC, sizeof hello->magic) != 0 || hello->node_id == 0 ||
        !memchr(hello->backend, '\0', sizeof hello->backend) ||
        !memchr(hello->address, '\0', sizeof hello->address)) {
        return FAIL(KVF_INVALID, "it is not a kvferry store's port for peers");
    }
    return KVF_OK;
}

static kvf_status sign(const struct handshake *handshake, bool as_caller, const kvf_digest *key,
                       kvf_digest *signature)
{
    const struct hello *caller = handshake->is_caller ? &handshake->ours : &handshake->theirs;
    const struct hello *callee = handshake->is_caller ? &handshake->theirs : &handshake->ours;
    uint8_t text[1 + 2 * sizeof(struct hello)] = {as_caller ? 'C' : 'S'};
    memcpy(text + 1, caller, sizeof *caller);
    memcpy(text + 1 + sizeof *caller, callee, sizeof *callee);
    return HMAC(EVP_sha256(), key, sizeof *key, text, sizeof text, (uint8_t *)signature, NULL)
               ? KVF_OK
               : FAIL(KVF_NO_MEMORY, "OpenSSL cannot compute an HMAC");
}

// With one key, both places of a proof are made with it.
static const kvf_digest *key_for_place(const struct cluster_keys *keys, size_t place)
{
    return &keys->items[place < keys->count ? place : 0];
}

kvf_status handshake_prove(const struct handshake *handshake, const struct cluster_keys *keys,
                           struct proof *proof)
{
    for (size_t i = 0; i < MAX_KEYS; i++) {
        TRY(sign(handshake, handshake->is_caller, key_for_place(keys, i), &proof->by_key[i]));
    }
    return KVF_OK;
}

kvf_status handshake_check_proof(const struct handshake *handshake, const struct cluster_keys *keys)
{
    for (size_t ours = 0; ours < MAX_KEYS; ours++) {
        kvf_digest expected;
        TRY(sign(handshake, !handshake->is_caller, key_for_place(keys, ours), &expected));
        for (size_t i = 0; i < MAX_KEYS; i++) {
            if (CRYPTO_memcmp(&expected, &handshake->their_proof.by_key[i], sizeof expected) == 0) {
                return KVF_OK;
            }
        }
    }
    if (!handshake->theirs.has_key != !handshake->ours.has_key) {
        return FAIL(KVF_INVALID, "%s has no cluster key: give both the same --key-file",
                    handshake->ours.has_key ? "the peer" : "this node");
    }
    return FAIL(KVF_INVALID, "the peer has another cluster key: give both the same --key-file");
}

static kvf_status agree_on(const char *what, struct version_range ours, struct version_range theirs,
                           uint16_t *version)
{
    *version = MIN(ours.highest, theirs.highest);
    if (*version < MAX(ours.lowest, theirs.lowest)) {
        return FAIL(KVF_UNSUPPORTED,
                    "the peer speaks %s versions %u to %u, and this node %u to %u: upgrade the "
                    "older one",
                    what, theirs.lowest, theirs.highest, ours.lowest, ours.highest);
    }
    return KVF_OK;
}

kvf_status handshake_agree(const struct handshake *handshake, uint16_t *version)
{
    const struct hello *ours = &handshake->ours;
    const struct hello *theirs = &handshake->theirs;
    uint16_t frames_version = 0;
    TRY(agree_on("transport", ours->frames, theirs->frames, &frames_version));
    TRY(agree_on("protocol", ours->messages, theirs->messages, version));
    if (strcmp(ours->backend, theirs->backend) != 0) {
        return FAIL(KVF_UNSUPPORTED,
                    "the peer uses %s, and this node %s: give both the same --transport",
                    theirs->backend, ours->backend);
    }
    return KVF_OK;
}
