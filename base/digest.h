// SHA-256, and digests as text.
#ifndef KVFERRY_BASE_DIGEST_H
#define KVFERRY_BASE_DIGEST_H

#include <string.h>

#include <openssl/sha.h>

#include "kvferry.h"

// A plain value: a copy of it goes on from the same input. OpenSSL's EVP interface would allocate
// for each of a prompt's keys.
struct hasher {
    SHA256_CTX context;
};

struct digest_text {
    char text[2 * KVF_DIGEST_BYTES + 1];
};

// `domain` keeps one kind of digest from ever equalling another.
struct hasher hasher_start(const char *domain);

// With no domain: the hash that sha256sum prints.
struct hasher hasher_start_plain(void);

void hasher_add(struct hasher *hasher, const void *bytes, size_t size);
void hasher_add_u32(struct hasher *hasher, uint32_t value);

// The length goes first, so that neighbouring fields cannot run together. NULL is as "".
void hasher_add_field(struct hasher *hasher, const void *bytes, size_t size);
void hasher_add_text(struct hasher *hasher, const char *text);
kvf_digest hasher_finish(struct hasher *hasher);

struct digest_text digest_to_hex(const kvf_digest *digest);
bool digest_from_hex(const char *text, kvf_digest *digest);

static inline bool digest_equal(const kvf_digest *a, const kvf_digest *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

// Its first bytes, which are as good a hash as any.
static inline uint64_t short_key(const kvf_digest *key)
{
    uint64_t start = 0;
    memcpy(&start, key, sizeof start);
    return start;
}

static inline bool digest_is_zero(const kvf_digest *digest)
{
    static const kvf_digest zero;
    return digest_equal(digest, &zero);
}

#endif
