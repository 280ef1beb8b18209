// Settings for the address sanitizer, in the programs that load UCX or libfabric.
#include "kvferry.h"

// The "net" provider of libfabric 1.17 loses about 1 KiB with each endpoint.
KVF_API const char *leak_suppressions(void) __asm__("__lsan_default_suppressions");
const char *leak_suppressions(void)
{
    return "leak:/libfabric.so";
}

// GCC 12's runtime guesses the bounds of a loaded library's thread-local block from its address.
// Now and then it guesses wrong, and the leak check at exit crashes.
KVF_API const char *address_options(void) __asm__("__asan_default_options");
const char *address_options(void)
{
    return "intercept_tls_get_addr=0";
}
