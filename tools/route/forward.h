// A client's request, from the choice of a replica, through any retries, to the answer's last byte.
#ifndef KVFERRY_TOOLS_ROUTE_FORWARD_H
#define KVFERRY_TOOLS_ROUTE_FORWARD_H

#include "engine/api/problem.h"
#include "tools/route/state.h"

// Takes over the exchange. `method` is a literal.
void forward_start(struct router *router, struct exchange *exchange, const char *method,
                   bool has_prompt);

// Ends the exchange with an error of the router's own, which the caller counts.
void forward_refuse(struct router *router, struct exchange *exchange,
                    const struct problem *problem);

// Moves the requests that the replica has not begun to answer, if there is somewhere to go.
void forwards_leave(struct router *router, const struct replica *replica);

// Ends every exchange. A forward whose body a worker is reading stays listed until that is over.
void forwards_break_off(struct router *router, const struct problem *problem);

#endif
