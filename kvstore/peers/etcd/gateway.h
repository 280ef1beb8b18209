// JSON to and from etcd's v3 gateway: one call at a time, beside one stream.
//
// A failure's status is its kind, and its message has the cause and the remedy:
//   KVF_UNAVAILABLE  no answer          KVF_INVALID  TLS failed
//   KVF_IO_ERROR     etcd refused       KVF_CORRUPT  the answer is not etcd's
#ifndef KVFERRY_KVSTORE_PEERS_ETCD_GATEWAY_H
#define KVFERRY_KVSTORE_PEERS_ETCD_GATEWAY_H

#include <jansson.h>

#include "kvstore/peers/etcd/settings.h"

// One thread owns it, but for gateway_interrupt.
struct gateway;

// `settings` must outlive it.
kvf_status gateway_open(const struct etcd_settings *settings, struct gateway **gateway);
void gateway_close(struct gateway *gateway);

// Ends the stream. Later requests go to `endpoint`, and a call may take `timeout_ms`.
void gateway_aim(struct gateway *gateway, const struct endpoint *endpoint, uint32_t timeout_ms);

// Both take over `request`, which is NULL if there was no memory for it.
kvf_status gateway_call(struct gateway *gateway, const char *method, json_t *request,
                        json_t **reply);
kvf_status gateway_begin_stream(struct gateway *gateway, const char *method, json_t *request);

// The stream's next message, or KVF_PENDING at the deadline.
kvf_status gateway_read_stream(struct gateway *gateway, uint64_t deadline_ns, json_t **message);
kvf_status gateway_pause(struct gateway *gateway, uint32_t duration_ms);

// From any thread. The present wait, or else the next, ends with KVF_CANCELLED.
void gateway_interrupt(struct gateway *gateway);

// Sets the message that goes with KVF_CORRUPT.
kvf_status gateway_reject_answer(const char *flaw);

#endif
