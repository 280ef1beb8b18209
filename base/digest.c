#include "base/digest.h"

#include <ctype.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "keys and formats are little-endian");

static const char hex_digits[] = "0123456789abcdef";

struct hasher hasher_start_plain(void)
{
    struct hasher hasher;
    SHA256_Init(&hasher.context);
    return hasher;
}

struct hasher hasher_start(const char *domain)
{
    struct hasher hasher = hasher_start_plain();
    hasher_add_text(&hasher, domain);
    return hasher;
}

void hasher_add(struct hasher *hasher, const void *bytes, size_t size)
{
    SHA256_Update(&hasher->context, bytes, size);
}

void hasher_add_u32(struct hasher *hasher, uint32_t value)
{
    hasher_add(hasher, &value, sizeof value);
}

void hasher_add_field(struct hasher *hasher, const void *bytes, size_t size)
{
    uint64_t length = size;
    hasher_add(hasher, &length, sizeof length);
    hasher_add(hasher, bytes, size);
}

void hasher_add_text(struct hasher *hasher, const char *text)
{
    hasher_add_field(hasher, text, text ? strlen(text) : 0);
}

kvf_digest hasher_finish(struct hasher *hasher)
{
    kvf_digest digest;
    SHA256_Final(digest.bytes, &hasher->context);
    return digest;
}

struct digest_text digest_to_hex(const kvf_digest *digest)
{
    struct digest_text result = {0};
    for (size_t i = 0; i < KVF_DIGEST_BYTES; i++) {
        result.text[2 * i] = hex_digits[digest->bytes[i] >> 4];
        result.text[2 * i + 1] = hex_digits[digest->bytes[i] & 15];
    }
    return result;
}

bool digest_from_hex(const char *text, kvf_digest *digest)
{
    if (strlen(text) != 2 * sizeof digest->bytes) {
        return false;
    }
    *digest = (kvf_digest){0};
    for (size_t i = 0; text[i]; i++) {
        const char *digit = strchr(hex_digits, tolower((unsigned char)text[i]));
        if (!digit) {
            return false;
        }
        digest->bytes[i / 2] = (uint8_t)(digest->bytes[i / 2] << 4 | (digit - hex_digits));
    }
    return true;
}
