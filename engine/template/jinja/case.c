// Upper and lower case.
#include <utf8proc.h>

#include "engine/template/jinja/strings.h"

enum {
    SHARP_S = 0xdf
};

static bool raises_next(enum string_case style, int32_t code)
{
    if (style == CASE_TITLE) {
        utf8proc_category_t category = utf8proc_category(code);
        return category < UTF8PROC_CATEGORY_LU || category > UTF8PROC_CATEGORY_LT;
    }
    if (style == CASE_TITLE_FILTER) {
        return code_point_is_space(code) || code_point_is_one_of(code, "-({[<");
    }
    return style == CASE_UPPER;
}

struct value string_change_case(struct work *work, struct value string, enum string_case style)
{
    struct value result = EMPTY_STRING;
    bool is_capital = style == CASE_UPPER || style == CASE_TITLE_FILTER;
    bool raises = style != CASE_LOWER;
    for (size_t offset = 0; offset < string.size;) {
        int32_t code = string_next(work, string, &offset);
        if (!raises) {
            string_append_code_point(work, &result, utf8proc_tolower(code));
        } else if (code == SHARP_S) {
            string_append(work, &result, value_string(is_capital ? "SS" : "Ss"));
        } else {
            string_append_code_point(work, &result,
                                     is_capital ? utf8proc_toupper(code) : utf8proc_totitle(code));
        }
        raises = raises_next(style, code);
    }
    return result;
}
