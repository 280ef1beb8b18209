#include "tools/bench/serve/results.h"

#include <inttypes.h>
#include <math.h>

#include "base/clock.h"
#include "base/status.h"
#include "base/text.h"
#include "tools/bench/percentile.h"

enum {
    MESSAGE_BYTES = 1024,
    MAX_SHOWN_FAILURES = 10,
};

static const char *const group_keys[] = {"all_turns", "first_turns", "later_turns"};

// A figure that is not known is NAN.
struct figure {
    const char *key;
    const char *label;
    int decimals;
    double value;
};

struct column {
    struct figure figures[13];
};

static enum turn_group group_of(uint64_t turn)
{
    return turn == 0 ? FIRST_TURNS : LATER_TURNS;
}

static void tally_add(struct tally *tally, const struct stream *stream, uint64_t start_ns,
                      uint64_t end_ns)
{
    double first_token_ms = (double)(stream->first_token_ns - start_ns) / (double)NS_PER_MS;
    tally->start_ns = tally->completed_count == 0 ? start_ns : MIN(tally->start_ns, start_ns);
    tally->end_ns = MAX(tally->end_ns, end_ns);
    tally->completed_count++;
    tally->prompt_tokens += stream->usage.prompt_tokens;
    tally->output_tokens += stream->usage.output_tokens;
    tally->cached_tokens += stream->usage.cached_tokens;
    BUFFER_PUSH(&tally->first_token_ms, first_token_ms);
    buffer_append(&tally->gaps_ms, stream->gaps_ms.data, stream->gaps_ms.size);
}

void results_add(struct results *results, uint64_t turn, const struct stream *stream,
                 uint64_t start_ns, uint64_t end_ns)
{
    tally_add(&results->tallies[ALL_TURNS], stream, start_ns, end_ns);
    tally_add(&results->tallies[group_of(turn)], stream, start_ns, end_ns);
    results->lacks_counts |= !stream->usage.has_counts;
    results->has_cached |= stream->usage.has_cached;
}

// A server's words may have control characters, or be cut in the middle of a letter.
static void make_printable(const char *message, char printable[MESSAGE_BYTES])
{
    escape_controls(message, printable, MESSAGE_BYTES);
    json_t *as_utf8 = json_string(printable);
    for (char *byte = printable; *byte && !as_utf8; byte++) {
        *byte = (char)((unsigned char)*byte > '~' ? '?' : *byte);
    }
    json_decref(as_utf8);
}

void results_add_failure(struct results *results, uint64_t turn, const char *message)
{
    results->tallies[ALL_TURNS].failed_count++;
    results->tallies[group_of(turn)].failed_count++;
    if (!results->failures) {
        results->failures = json_object();
    }
    char key[MESSAGE_BYTES];
    make_printable(message, key);
    json_int_t count = json_integer_value(json_object_get(results->failures, key));
    json_object_set_new(results->failures, key, json_integer(count + 1));
}

static double percentile_of(struct buffer *values, double percent)
{
    size_t count = BUFFER_COUNT(*values, double);
    return count > 0 ? percentile(values->data, count, percent) : NAN;
}

static struct column work_out(struct results *results, enum turn_group group)
{
    struct tally *tally = &results->tallies[group];
    double seconds = (double)(tally->end_ns - tally->start_ns) / (double)NS_PER_SECOND;
    double prompt = results->lacks_counts ? NAN : (double)tally->prompt_tokens;
    double output = results->lacks_counts ? NAN : (double)tally->output_tokens;
    double cached = results->has_cached ? (double)tally->cached_tokens : NAN;
    return (struct column){{
        {"completed", "requests completed", 0, (double)tally->completed_count},
        {"failed", "requests failed", 0, (double)tally->failed_count},
        {"duration_s", "duration (s)", 2, seconds},
        {"prompt_tokens", "prompt tokens", 0, prompt},
        {"output_tokens", "output tokens", 0, output},
        {"cached_tokens", "cached tokens", 0, cached},
        {"cached_share", "cached share", 3, cached / prompt},
        {"first_token_median_ms", "first token, median (ms)", 2,
         percentile_of(&tally->first_token_ms, 50)},
        {"first_token_p99_ms", "first token, p99 (ms)", 2,
         percentile_of(&tally->first_token_ms, 99)},
        {"between_tokens_median_ms", "between tokens, median (ms)", 2,
         percentile_of(&tally->gaps_ms, 50)},
        {"between_tokens_p99_ms", "between tokens, p99 (ms)", 2,
         percentile_of(&tally->gaps_ms, 99)},
        {"output_tokens_per_s", "output tokens/s", 1, output / seconds},
        {"total_tokens_per_s", "total tokens/s", 1, (prompt + output) / seconds},
    }};
}

static json_t *column_as_json(const struct column *column)
{
    json_t *object = json_object();
    for (size_t i = 0; i < COUNT_OF(column->figures); i++) {
        const struct figure *figure = &column->figures[i];
        json_t *value = json_null();
        if (figure->decimals == 0 && figure->value < (double)INT64_MAX) {
            value = json_integer((json_int_t)figure->value);
        } else if (isfinite(figure->value)) {
            value = json_real(figure->value);
        }
        json_object_set_new(object, figure->key, value);
    }
    return object;
}

static void print_json(const struct results *results, const struct column *columns,
                       const struct workload *workload, const char *model, uint64_t concurrency)
{
    json_t *root = json_pack(
        "{ss ss s{sI sI sI sI sI sI sb sI}}", "version", kvf_version(), "model", model, "workload",
        workload->has_documents ? "documents" : "conversations",
        (json_int_t)workload->conversation_count, workload->has_documents ? "questions" : "turns",
        (json_int_t)workload->turn_count, "context_tokens", (json_int_t)workload->context_tokens,
        "input_tokens", (json_int_t)workload->input_tokens, "output_tokens",
        (json_int_t)workload->output_tokens, "concurrency", (json_int_t)concurrency, "token_ids",
        workload->uses_token_ids, "seed", (json_int_t)workload->seed);
    for (size_t group = 0; group < TURN_GROUP_COUNT; group++) {
        json_object_set_new(root, group_keys[group], column_as_json(&columns[group]));
    }
    json_object_set_new(root, "failures",
                        results->failures ? json_incref(results->failures) : json_object());
    json_dumpf(root, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
    printf("\n");
    json_decref(root);
}

static void print_heading(const struct workload *workload, const char *model, uint64_t concurrency)
{
    char name[MESSAGE_BYTES];
    make_printable(model, name);
    printf("%s: %" PRIu64 " %s of %" PRIu64 " %s, %" PRIu64 " at a time, --seed %" PRIu64 "\n",
           name, workload->conversation_count,
           workload->has_documents ? "documents" : "conversations", workload->context_tokens,
           workload->uses_token_ids ? "tokens" : "words", concurrency, workload->seed);
    printf("%s: %" PRIu64 " each, with %" PRIu64 " %s in and %" PRIu64 " tokens out\n\n",
           workload->has_documents ? "questions" : "turns", workload->turn_count,
           workload->input_tokens, workload->uses_token_ids ? "tokens" : "words",
           workload->output_tokens);
}

static void print_table(const struct results *results, const struct column *columns)
{
    printf("%-28s %12s %12s %12s\n", "", "all turns", "first turns", "later turns");
    for (size_t row = 0; row < COUNT_OF(columns->figures); row++) {
        printf("%-28s", columns->figures[row].label);
        for (size_t group = 0; group < TURN_GROUP_COUNT; group++) {
            const struct figure *figure = &columns[group].figures[row];
            if (isfinite(figure->value)) {
                printf(" %12.*f", figure->decimals, figure->value);
            } else {
                printf(" %12s", "-");
            }
        }
        printf("\n");
    }
    if (results->lacks_counts) {
        printf("\nThe server does not report usage, so token counts are unknown.\n");
    } else if (!results->has_cached && results->tallies[ALL_TURNS].completed_count > 0) {
        printf("\nThe server does not report usage.prompt_tokens_details.cached_tokens.\n");
    }
}

static void print_failures(const struct results *results)
{
    const char *message = NULL;
    json_t *count = NULL;
    size_t shown_count = 0;
    json_object_foreach(results->failures, message, count) {
        if (shown_count++ == MAX_SHOWN_FAILURES) {
            fprintf(stderr, "--json lists the other failures\n");
            break;
        }
        fprintf(stderr, "%" JSON_INTEGER_FORMAT " failed: %s\n", json_integer_value(count),
                message);
    }
}

kvf_status results_print(struct results *results, const struct workload *workload,
                         const char *model, uint64_t concurrency, bool as_json)
{
    struct column columns[TURN_GROUP_COUNT];
    for (enum turn_group group = 0; group < TURN_GROUP_COUNT; group++) {
        const struct tally *tally = &results->tallies[group];
        if (tally->first_token_ms.failed || tally->gaps_ms.failed) {
            return FAIL_NO_MEMORY();
        }
        columns[group] = work_out(results, group);
    }
    if (as_json) {
        print_json(results, columns, workload, model, concurrency);
    } else {
        print_heading(workload, model, concurrency);
        print_table(results, columns);
    }
    fflush(stdout);
    print_failures(results);
    return KVF_OK;
}

void results_free(struct results *results)
{
    for (size_t group = 0; group < TURN_GROUP_COUNT; group++) {
        buffer_free(&results->tallies[group].first_token_ms);
        buffer_free(&results->tallies[group].gaps_ms);
    }
    json_decref(results->failures);
}
