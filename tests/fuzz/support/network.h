// The linker puts these in the place of a store's transport and clock, so that nothing is ever
// dialled and no target waits.
#ifndef KVFERRY_TESTS_FUZZ_SUPPORT_NETWORK_H
#define KVFERRY_TESTS_FUZZ_SUPPORT_NETWORK_H

#include "kvstore/protocol.h"
#include "transport/transport.h"

#define OWN_ADDRESS "127.0.0.1:1"

// The store hears of it when it next advances. A message must last until then.
void network_post(struct transport_event event);

// The link on which the store last called this address and which it has not dropped, or 0.
link_id network_link_to(const char *address);

// Forgets, and returns, the id of the oldest request of that type on the link; or 0.
uint64_t network_take_request(link_id link, uint16_t type);

// Ends the oldest read. False if there is none.
bool network_end_read(kvf_status status);

// Also by the peer. Its reads fail.
void network_take_down(link_id link);

void skip_time(uint64_t duration_ms);

#endif
