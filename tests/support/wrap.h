// For a function that CMakeLists.txt gives to the linker's --wrap.
#ifndef KVFERRY_TESTS_SUPPORT_WRAP_H
#define KVFERRY_TESTS_SUPPORT_WRAP_H

// Declares real_NAME, which is the function as it was.
#define UNWRAP(name) __typeof__(name) real_##name __asm__("__real_" #name)

// Also declares fake_NAME, which all calls of `name` reach instead.
#define WRAP(name)                                                                                 \
    UNWRAP(name);                                                                                  \
    __typeof__(name) fake_##name __asm__("__wrap_" #name)

#endif
