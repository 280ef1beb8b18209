#include "kvstore/peers/etcd/settings.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include <curl/curl.h>
#include <openssl/err.h>
#include <openssl/pem.h>

#include "base/status.h"

enum {
    LONGEST_LEASE_SECONDS = 24 * 60 * 60
};

bool is_listable(const char *address, size_t length)
{
    for (size_t i = 0; i < length; i++) {
        unsigned char byte = (unsigned char)address[i];
        if (byte <= ' ' || byte > '~' || byte == ',') {
            return false;
        }
    }
    return length > 0 && length < ADDRESS_BYTES;
}

static bool is_loopback(const char *host)
{
    struct in_addr address;
    if (inet_pton(AF_INET, host, &address) == 1) {
        return ntohl(address.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    }
    return strcasecmp(host, "localhost") == 0 || strcmp(host, "[::1]") == 0;
}

static kvf_status read_endpoint(const char *text, size_t length, struct endpoint *endpoint)
{
    if (memchr(text, '@', length)) {
        return FAIL(KVF_INVALID, "a URL may not hold a user or a password: use --etcd-cert");
    }
    if (length >= URL_BYTES) {
        return FAIL(KVF_INVALID, "a URL may have at most %d bytes", URL_BYTES - 1);
    }
    char *url = memcpy(endpoint->url, text, length);
    endpoint->uses_tls = strncasecmp(url, "https://", strlen("https://")) == 0;
    bool is_http = endpoint->uses_tls || strncasecmp(url, "http://", strlen("http://")) == 0;
    char *host = NULL;
    CURLU *parts = curl_url();
    bool is_sound = is_http && !strpbrk(url, "?#") &&
                    curl_url_set(parts, CURLUPART_URL, url, 0) == CURLUE_OK &&
                    curl_url_get(parts, CURLUPART_HOST, &host, 0) == CURLUE_OK;
    endpoint->is_loopback = is_sound && is_loopback(host);
    curl_free(host);
    curl_url_cleanup(parts);
    if (!is_sound) {
        return FAIL(KVF_INVALID, "'%s' is not like http://HOST:PORT or https://HOST:PORT", url);
    }
    while (url[length - 1] == '/') {
        url[--length] = '\0';
    }
    return KVF_OK;
}

static kvf_status read_endpoints(const struct etcd_params *params, struct etcd_settings *settings)
{
    bool wants_tls = params->ca_file || params->cert_file;
    for (const char *text = params->urls;; text++) {
        if (settings->endpoint_count == MAX_ENDPOINTS) {
            return FAIL(KVF_INVALID, "give at most %d URLs", MAX_ENDPOINTS);
        }
        struct endpoint *endpoint = &settings->endpoints[settings->endpoint_count++];
        size_t length = strcspn(text, ",");
        TRY(read_endpoint(text, length, endpoint));
        if (wants_tls && !endpoint->uses_tls) {
            return FAIL(KVF_INVALID, "%s would not use the certificates: begin it with https://",
                        endpoint->url);
        }
        text += length;
        if (*text == '\0') {
            return KVF_OK;
        }
    }
}

// The file holds a certificate, or a key if `certificate` is NULL.
static kvf_status read_pem(const char *path, X509 **certificate, EVP_PKEY **key)
{
    FILE *file = fopen(path, "re");
    if (!file) {
        return FAIL(KVF_INVALID, "cannot read %s: %s", path, error_text(errno));
    }
    char no_password[] = ""; // or OpenSSL would ask at the terminal
    bool is_found = certificate ? PEM_read_X509_AUX(file, certificate, NULL, no_password) != NULL
                                : PEM_read_PrivateKey(file, key, NULL, no_password) != NULL;
    fclose(file);
    return is_found ? KVF_OK
                    : FAIL(KVF_INVALID, "%s holds no %s in PEM format", path,
                           certificate ? "certificate" : "unencrypted private key");
}

// libcurl reads the files for each connection, so they may be renewed. This finds mistakes early.
static kvf_status check_certificates(const struct etcd_params *params)
{
    if (!params->cert_file != !params->key_file) {
        return FAIL(KVF_INVALID, "give both --etcd-cert and --etcd-key, or neither");
    }
    X509 *authority = NULL;
    X509 *certificate = NULL;
    EVP_PKEY *key = NULL;
    kvf_status status = params->ca_file ? read_pem(params->ca_file, &authority, NULL) : KVF_OK;
    if (status == KVF_OK && params->cert_file) {
        status = read_pem(params->cert_file, &certificate, NULL);
    }
    if (status == KVF_OK && params->key_file) {
        status = read_pem(params->key_file, NULL, &key);
    }
    if (key && X509_check_private_key(certificate, key) != 1) {
        status = FAIL(KVF_INVALID, "%s is not the key of %s", params->key_file, params->cert_file);
    }
    X509_free(authority);
    X509_free(certificate);
    EVP_PKEY_free(key);
    ERR_clear_error();
    return status;
}

kvf_status settings_read(const struct etcd_params *params, struct etcd_settings *settings)
{
    ASSERT(params->urls && params->prefix && params->own_address);
    TRY(read_endpoints(params, settings));
    TRY(check_certificates(params));
    if (params->lease_seconds == 0 || params->lease_seconds > LONGEST_LEASE_SECONDS) {
        return FAIL(KVF_INVALID, "a lease must last from 1 to %d s", LONGEST_LEASE_SECONDS);
    }
    if (!is_listable(params->own_address, strlen(params->own_address))) {
        return FAIL(KVF_INVALID, "'%s' is not an address like HOST:PORT", params->own_address);
    }
    size_t length = strlen(params->prefix);
    size_t longest = FOLDER_BYTES - sizeof "/members/";
    if (length == 0 || length > longest) {
        return FAIL(KVF_INVALID, "the prefix must have from 1 to %zu bytes", longest);
    }
    length -= params->prefix[length - 1] == '/';
    snprintf(settings->folder, FOLDER_BYTES, "%.*s/members/", (int)length, params->prefix);
    snprintf(settings->own_address, ADDRESS_BYTES, "%s", params->own_address);
    snprintf(settings->ca_file, PATH_MAX, "%s", params->ca_file ? params->ca_file : "");
    snprintf(settings->cert_file, PATH_MAX, "%s", params->cert_file ? params->cert_file : "");
    snprintf(settings->key_file, PATH_MAX, "%s", params->key_file ? params->key_file : "");
    settings->lease_seconds = params->lease_seconds;
    return KVF_OK;
}
