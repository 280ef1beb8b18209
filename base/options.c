#include "base/options.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/status.h"
#include "base/text.h"

enum {
    NAME_BYTES = 64,
    MAX_FLAGS = 64,
    LEAST_ALIKE = 3, // first letters, for one flag to be suggested for another
};

static kvf_status list_add(struct text_list *list, const char *item)
{
    if (list->count == MAX_LIST_ITEMS) {
        return FAIL(KVF_INVALID, "more than %d values", MAX_LIST_ITEMS);
    }
    list->items[list->count++] = item;
    return KVF_OK;
}

static kvf_status parse_switch(const char *text, bool *value)
{
    static const char *const words[] = {"0", "1", "false", "true", "no", "yes", "off", "on"};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (strcasecmp(text, words[i]) == 0) {
            *value = i % 2 == 1;
            return KVF_OK;
        }
    }
    return FAIL(KVF_INVALID, "'%s' is neither true nor false", text);
}

static kvf_status set_value(const struct flag *flag, const char *text, void *value)
{
    if (*text == '\0') {
        return FAIL(KVF_INVALID, "the value is empty");
    }
    switch (flag->kind) {
    case OPTION_SWITCH:
        return parse_switch(text, value);
    case OPTION_TEXT:
        *(const char **)value = text;
        return KVF_OK;
    case OPTION_LIST:
        return list_add(value, text);
    case OPTION_SIZE:
        TRY(parse_size(text, value));
        return *(uint64_t *)value > 0 ? KVF_OK : FAIL(KVF_INVALID, "the size must be above 0");
    case OPTION_COUNT:
        return parse_count(text, value);
    }
    return KVF_INVALID;
}

static kvf_status split_list(const char *text, struct text_list *list)
{
    list->storage = strdup(text);
    if (!list->storage) {
        return FAIL_NO_MEMORY();
    }
    char *rest = NULL;
    for (char *item = strtok_r(list->storage, ":", &rest); item;
         item = strtok_r(NULL, ":", &rest)) {
        TRY(list_add(list, item));
    }
    return KVF_OK;
}

// What follows "--" on the command line.
static const char *word_of(const struct flag *flag)
{
    const char *slash = strchr(flag->name, '/');
    return slash ? slash + 1 : flag->name;
}

static void name_variable(const struct flag *flag, char name[NAME_BYTES])
{
    snprintf(name, NAME_BYTES, "KVFERRY_%s", flag->name);
    for (char *letter = name; *letter; letter++) {
        *letter = (char)(strchr("-/", *letter) ? '_' : toupper((unsigned char)*letter));
    }
}

static kvf_status read_variable(const struct flag *flag, void *value)
{
    char name[NAME_BYTES];
    name_variable(flag, name);
    const char *text = getenv(name);
    // Kubernetes sets KVFERRY_PORT to such a URL in every pod beside a service named kvferry.
    if (!text || *text == '\0' || (flag->kind == OPTION_COUNT && strstr(text, "tcp://") == text)) {
        return KVF_OK;
    }
    kvf_status status =
        flag->kind == OPTION_LIST ? split_list(text, value) : set_value(flag, text, value);
    return status == KVF_OK ? KVF_OK : FAIL(status, "%s: %s", name, kvf_last_error());
}

// How many letters they begin with alike, and a little more if they are equally long.
static size_t likeness(const char *known, const char *name, size_t name_length)
{
    size_t alike = 0;
    while (alike < name_length && strncasecmp(known, name, alike + 1) == 0) {
        alike++;
    }
    return alike < LEAST_ALIKE ? 0 : 2 * alike + (strlen(known) == name_length);
}

static const struct flag *find_flag(const struct flag *flags, const char *word)
{
    size_t length = strcspn(word, "=");
    const struct flag *similar = NULL;
    size_t best = 0;
    const char *name = word + strspn(word, "-");
    size_t name_length = length - (size_t)(name - word);
    for (const struct flag *flag = flags; flag->name; flag++) {
        const char *known = word_of(flag);
        if (name == word + 2 && strlen(known) == name_length &&
            strncmp(known, name, name_length) == 0) {
            return flag;
        }
        if (likeness(known, name, name_length) > best) {
            best = likeness(known, name, name_length);
            similar = flag;
        }
    }
    if (similar) {
        set_last_error("unknown flag %.*s: did you mean --%s?", (int)length, word,
                       word_of(similar));
    } else {
        set_last_error("unknown flag %.*s", (int)length, word);
    }
    return NULL;
}

// Moves `*word` on if the value is the next word.
static kvf_status read_flag(const struct flag *flag, const char *const **word, void *value)
{
    const char *equals = strchr(**word, '=');
    const char *next = (*word)[1];
    const char *text = "true";
    if (equals) {
        text = equals + 1;
    } else if (flag->kind != OPTION_SWITCH) {
        if (!next || strncmp(next, "--", 2) == 0) {
            return FAIL(KVF_INVALID, "--%s needs a value: %s", word_of(flag), flag->value_name);
        }
        text = *++*word;
    }
    kvf_status status = set_value(flag, text, value);
    return status == KVF_OK ? KVF_OK : FAIL(status, "--%s: %s", word_of(flag), kvf_last_error());
}

kvf_status options_parse(const struct flag *flags, const char *const *arguments, void *values,
                         struct text_list *operands)
{
    bool given[MAX_FLAGS] = {false};
    for (const char *const *word = arguments; word && *word; word++) {
        if (**word != '-') {
            TRY(operands ? list_add(operands, *word)
                         : FAIL(KVF_INVALID, "unexpected argument '%s'", *word));
            continue;
        }
        const struct flag *flag = find_flag(flags, *word);
        if (!flag) {
            return KVF_INVALID;
        }
        if (given[flag - flags] && flag->kind != OPTION_LIST) {
            return FAIL(KVF_INVALID, "--%s may be given only once", word_of(flag));
        }
        given[flag - flags] = true;
        TRY(read_flag(flag, &word, (char *)values + flag->offset));
    }
    for (const struct flag *flag = flags; flag->name; flag++) {
        if (!given[flag - flags]) {
            TRY(read_variable(flag, (char *)values + flag->offset));
        }
    }
    return KVF_OK;
}

kvf_status options_split(const struct flag *own_flags, const struct flag *other_flags,
                         const char *const *arguments, struct buffer *own, struct buffer *others)
{
    for (const char *const *word = arguments; *word; word++) {
        const struct flag *other = **word == '-' ? find_flag(other_flags, *word) : NULL;
        const struct flag *flag = **word == '-' ? find_flag(own_flags, *word) : NULL;
        struct buffer *list = other && !flag ? others : own;
        flag = flag ? flag : other;
        BUFFER_PUSH(list, *word);
        if (flag && flag->kind != OPTION_SWITCH && !strchr(*word, '=') && word[1]) {
            word++;
            BUFFER_PUSH(list, *word);
        }
    }
    const char *end = NULL;
    BUFFER_PUSH(own, end);
    BUFFER_PUSH(others, end);
    return own->failed || others->failed ? FAIL_NO_MEMORY() : KVF_OK;
}

void options_print_help(const struct flag *flags, FILE *out)
{
    for (const struct flag *flag = flags; flag->name; flag++) {
        char usage[NAME_BYTES];
        snprintf(usage, sizeof usage, "--%s %s", word_of(flag),
                 flag->value_name ? flag->value_name : "");
        fprintf(out, "  %-26s %s\n", usage, flag->help);
    }
}

void options_print_variables(const struct flag *flags, FILE *out)
{
    fprintf(out, "A flag that is not given is read from its variable:\n");
    for (const struct flag *flag = flags; flag->name; flag++) {
        char name[NAME_BYTES];
        name_variable(flag, name);
        fprintf(out, "  --%-24s %s%s\n", word_of(flag), name,
                flag->kind == OPTION_LIST ? ", with ':' between the values" : "");
    }
}
