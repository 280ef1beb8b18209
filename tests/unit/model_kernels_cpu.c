// What only the CPU has: its refusals, and numbers converted one at a time.
#include <math.h>

#include "kernels/model/cpu/fp8.h"
#include "kernels/model/cpu/loops.h"
#include "tests/support/model_reference.h"
#include "tests/support/model_rig.h"

static void shapes_that_cannot_be_computed_are_refused_by_name(void **state)
{
    const struct model_ops *ops = model_ops_for_cpu();
    struct device *device = NULL;
    assert_error(ops->open(&(struct device_params){.head_dim = 20}, &device), KVF_UNSUPPORTED,
                 "head size of 20");
    assert_error(ops->open(&(struct device_params){.head_dim = 584}, &device), KVF_UNSUPPORTED,
                 "head size of 584");
    assert_error(ops->open(&(struct device_params){.thread_count = 5000}, &device), KVF_INVALID,
                 "5000 threads");
    assert_ok(ops->open(&(struct device_params){.head_dim = 64}, &device));
    const struct weight *weight = NULL;
    const struct weight_part parts[] = {{"", .column_count = 8, .row_stride = 8},
                                        {"", .column_count = 12, .row_stride = 12},
                                        {"", .column_count = 8, .row_stride = 7}};
    assert_error(ops->weight_create(device, parts, 0, &weight), KVF_INVALID, "parts, not 0");
    assert_error(ops->weight_create(device, parts, 2, &weight), KVF_INVALID, "8 and 12 columns");
    assert_error(ops->weight_create(device, parts + 1, 1, &weight), KVF_UNSUPPORTED, "width of 12");
    assert_error(ops->weight_create(device, parts + 2, 1, &weight), KVF_INVALID, "row stride");
    ops->close(device);
}

struct format {
    enum dtype dtype;
    int fraction_bits;
    int bias;
    uint16_t infinity;
};

static const struct format formats[] = {{DTYPE_BFLOAT16, 7, 127, 0x7f80},
                                        {DTYPE_FLOAT16, 10, 15, 0x7c00}};

// By the definition. For infinity's bits it gives the power of two that would come next.
static double size_of(const struct format *format, int bits)
{
    int exponent = bits >> format->fraction_bits;
    int fraction = bits - (exponent << format->fraction_bits);
    int whole = exponent > 0 ? fraction + (1 << format->fraction_bits) : fraction;
    return ldexp(whole, MAX(exponent, 1) - format->bias - format->fraction_bits);
}

static uint16_t narrow(enum dtype dtype, float value)
{
    uint16_t bits = 0;
    dtype_write(dtype, &bits, 0, value);
    return bits;
}

static void every_16_bit_number_is_read_exactly_and_rounded_to_even(void **state)
{
    for (const struct format *format = formats; format < formats + COUNT_OF(formats); format++) {
        enum dtype dtype = format->dtype;
        for (uint16_t bits = 0; bits < format->infinity; bits++) {
            float value = (float)size_of(format, bits);
            float halfway = (float)((value + size_of(format, bits + 1)) / 2);
            const uint16_t pair[] = {bits, bits | 0x8000};
            assert_true(dtype_read(dtype, pair, 0) == value &&
                        dtype_read(dtype, pair, 1) == -value);
            assert_int_equal(narrow(dtype, value), pair[0]);
            assert_int_equal(narrow(dtype, -value), pair[1]);
            assert_int_equal(narrow(dtype, nextafterf(halfway, 0)), bits);
            assert_int_equal(narrow(dtype, halfway), bits + bits % 2);
            assert_int_equal(narrow(dtype, nextafterf(halfway, INFINITY)), bits + 1);
        }
        assert_int_equal(narrow(dtype, INFINITY), format->infinity);
        assert_true(round_to(dtype, -INFINITY) == -INFINITY);
        assert_true(isnan(round_to(dtype, NAN)));
        assert_true(isnan(round_to(dtype, nanf("0x3fffff"))));
    }
}

static void vectors_convert_as_single_numbers_do(void **state)
{
    enum {
        COUNT = 1 << 16
    };
    static uint16_t all[COUNT];
    static float wide[COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        all[i] = (uint16_t)i;
    }
    for (size_t kind = 0; cpu_loops(kind); kind++) {
        for (size_t format = 0; format < COUNT_OF(formats); format++) {
            enum dtype dtype = formats[format].dtype;
            cpu_loops(kind)->widen(dtype, all, COUNT, wide);
            for (size_t i = 0; i < COUNT; i++) {
                float expected = dtype_read(dtype, all, i);
                assert_true(isnan(expected) ? isnan(wide[i]) : wide[i] == expected);
            }
        }
    }
}

static void every_fp8_code_becomes_a_half_and_comes_back(void **state)
{
    enum {
        COUNT = 1 << 8
    };
    uint8_t codes[COUNT];
    uint16_t halves[COUNT];
    float values[COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        codes[i] = (uint8_t)i;
    }
    fp8_to_halves(codes, COUNT, halves);
    for (size_t i = 0; i < COUNT; i++) {
        double expected = reference_fp8_value(codes[i]);
        values[i] = dtype_read(DTYPE_FLOAT16, halves, i) * FP8_HALF_FACTOR;
        assert_true(isnan(expected) ? isnan(values[i]) : values[i] == expected);
    }
    assert_true(fp8_scale(values, COUNT) == 1);
    fp8_encode(values, COUNT, 1, codes);
    for (size_t i = 0; i < COUNT; i++) {
        assert_true(isnan(values[i]) ? isnan(reference_fp8_value(codes[i])) : codes[i] == i);
    }
}

static void fp8_saturates_and_underflows(void **state)
{
    const float values[] = {449, 464, 465, -1e30F, INFINITY, 0x1p-10F, -1e-40F, 0x1.000002p-10F};
    const uint8_t expected[] = {0x7e, 0x7e, 0x7e, 0xfe, 0x7e, 0x00, 0x80, 0x01};
    uint8_t codes[COUNT_OF(values)];
    fp8_encode(values, COUNT_OF(values), 1, codes);
    assert_memory_equal(codes, expected, sizeof codes);
}

static void dtypes_have_the_names_that_torch_gives_them(void **state)
{
    enum dtype dtype = DTYPE_FLOAT32;
    assert_true(dtype_from_name("bfloat16", &dtype) && dtype == DTYPE_BFLOAT16);
    assert_true(dtype_from_name("float16", &dtype) && dtype == DTYPE_FLOAT16);
    assert_false(dtype_from_name("float8", &dtype));
    assert_string_equal(dtype_name(DTYPE_FLOAT32), "float32");
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shapes_that_cannot_be_computed_are_refused_by_name),
        cmocka_unit_test(every_16_bit_number_is_read_exactly_and_rounded_to_even),
        cmocka_unit_test(vectors_convert_as_single_numbers_do),
        cmocka_unit_test(every_fp8_code_becomes_a_half_and_comes_back),
        cmocka_unit_test(fp8_saturates_and_underflows),
        cmocka_unit_test(dtypes_have_the_names_that_torch_gives_them),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
