#include "tests/support/toy_engine.h"

#include <string.h>

#include "kernels/model/noise.h"
#include "tests/support/harness.h"

enum {
    MOST_ROUNDS = 100000,
    PERCENT = 100,
};

uint32_t toy_random(struct toy *toy, uint32_t below)
{
    return (uint32_t)(noise_bits(toy->seed, toy->draw_count++) % below);
}

static uint64_t true_kv(const struct toy_job *job, uint32_t position)
{
    uint64_t kv = job->salt_hash;
    for (uint32_t i = 0; i <= position; i++) {
        kv = noise_bits(kv, job->expected[i]);
    }
    return kv;
}

// Mostly it counts on, so that some drafts are right.
static uint32_t next_token(uint64_t kv, uint32_t token)
{
    return (kv >> 32) % 3 == 0 ? (uint32_t)(kv % TOY_VOCABULARY) : (token + 1) % TOY_VOCABULARY;
}

static uint64_t *page_place(struct toy *toy, const struct sequence *sequence, uint32_t position)
{
    assert_in_range(position / TOY_BLOCK_TOKENS + 1, 1, sequence->block_count);
    int32_t block = sequence->blocks[position / TOY_BLOCK_TOKENS];
    return &toy->pages[block * TOY_BLOCK_TOKENS + position % TOY_BLOCK_TOKENS];
}

static struct toy_table table_of(const struct sequence *sequence)
{
    struct toy_table table = {0};
    memcpy(table.blocks, sequence->blocks, sequence->block_count * sizeof *table.blocks);
    return table;
}

static void check_table(const struct toy_table *table, const struct sequence *sequence,
                        uint32_t end_token)
{
    assert_memory_equal(table->blocks, sequence->blocks,
                        divide_up(end_token, TOY_BLOCK_TOKENS) * sizeof *table->blocks);
}

// ---- The device, which does a step's work at the last moment ----

static void write_kv(struct toy *toy, const struct work *work, const struct drawn *previous,
                     uint32_t *tokens)
{
    const struct toy_job *job = (const struct toy_job *)work->sequence;
    uint64_t kv = work->first_token > 0 ? true_kv(job, work->first_token - 1) : job->salt_hash;
    for (uint32_t at = work->first_token; at < work->first_token + work->row_count; at++) {
        tokens[at] = work->input_draw == NO_DRAW ? job->sequence.tokens[at]
                                                 : previous[work->input_draw].token;
        kv = noise_bits(kv, tokens[at]);
        *page_place(toy, &job->sequence, at) = kv;
    }
}

static void attend_and_draw(struct toy *toy, const struct work *work, const uint32_t *tokens,
                            struct drawn *drawn)
{
    const struct toy_job *job = (const struct toy_job *)work->sequence;
    uint64_t kv = job->salt_hash;
    for (uint32_t at = 0; at < work->first_token; at++) {
        kv = noise_bits(kv, job->expected[at]);
        assert_true(*page_place(toy, work->sequence, at) == kv);
    }
    for (uint32_t i = 0; i < work->draw_count; i++) {
        uint32_t at = work->first_token + work->row_count - work->draw_count + i;
        drawn[work->first_draw + i].token =
            next_token(*page_place(toy, work->sequence, at), tokens[at]);
    }
}

// Returns where the load of the step's overlapping sequence has ended: 0 if it failed.
static uint32_t load_layers(struct toy *toy, struct sequence *sequence)
{
    if (toy_random(toy, PERCENT) < toy->failure_percent) {
        toy->void_count++;
        return 0;
    }
    for (uint32_t at = sequence->planned_count; at < sequence->coming.end_token; at++) {
        *page_place(toy, sequence, at) = true_kv((struct toy_job *)sequence, at);
    }
    return sequence->coming.end_token;
}

static void complete_step(struct toy *toy)
{
    struct toy_step *step = &toy->steps[toy->completed_count++ % 2];
    struct sequence *overlapping = step->schedule.overlapping;
    uint32_t loaded_end = overlapping ? load_layers(toy, overlapping) : 0;
    const struct toy_step *previous = &toy->steps[toy->completed_count % 2];
    uint32_t tokens[TOY_MAX_JOBS][TOY_MAX_TOKENS];
    for (uint32_t i = 0; i < step->schedule.work_count; i++) {
        const struct work *work = &step->works[i];
        check_table(&step->tables[i], work->sequence, work->first_token + work->row_count);
        write_kv(toy, work, previous->drawn, tokens[i]);
    }
    for (uint32_t i = 0; i < step->schedule.work_count; i++) {
        const struct work *work = &step->works[i];
        if (!overlapping || work->sequence != overlapping || loaded_end > 0) {
            attend_and_draw(toy, work, tokens[i], step->drawn);
        } else {
            *page_place(toy, work->sequence, work->first_token) = 0;
        }
    }
    if (overlapping) {
        scheduler_restored(
            &toy->scheduler, overlapping,
            (struct restored){.end_token = loaded_end, .expects_more = loaded_end == 0});
    }
    scheduler_complete(&toy->scheduler, &step->schedule, step->drawn);
}

// ---- The tiers ----

static void check_saved(struct toy *toy, struct toy_transfer transfer, bool keeps)
{
    check_table(&transfer.table, &transfer.job->sequence, transfer.end_token);
    uint64_t kv = transfer.job->salt_hash;
    for (uint32_t at = 0; at < transfer.end_token; at++) {
        kv = noise_bits(kv, transfer.job->expected[at]);
        assert_true(*page_place(toy, &transfer.job->sequence, at) == kv);
        if (keeps && at >= transfer.first_token) {
            toy->store[kv % TOY_STORE_PLACES] = kv;
        }
    }
}

static bool start_save(void *context, struct sequence *sequence, uint32_t end_token)
{
    struct toy *toy = context;
    struct toy_transfer transfer = {(struct toy_job *)sequence, sequence->saved_count, end_token,
                                    table_of(sequence)};
    check_saved(toy, transfer, false);
    BUFFER_PUSH(&toy->transfers, transfer);
    return true;
}

// What it may write to is spoilt from the start.
static bool start_restore(void *context, struct sequence *sequence)
{
    struct toy *toy = context;
    struct toy_transfer transfer = {.job = (struct toy_job *)sequence};
    for (uint32_t at = sequence->planned_count; at + 1 < sequence->token_count; at++) {
        *page_place(toy, sequence, at) = 0;
    }
    BUFFER_PUSH(&toy->transfers, transfer);
    return true;
}

static uint32_t held_end(const struct toy *toy, const struct toy_job *job, uint32_t first,
                         uint32_t most)
{
    while (first < most &&
           toy->store[true_kv(job, first) % TOY_STORE_PLACES] == true_kv(job, first)) {
        first++;
    }
    return first;
}

static void begin_overlap(struct toy *toy, struct toy_transfer *transfer)
{
    struct sequence *sequence = &transfer->job->sequence;
    if (sequence->state != SEQUENCE_RESTORING || sequence->coming.stage != COMING_NONE ||
        sequence->is_handed_over || toy_random(toy, PERCENT) >= toy->overlap_percent) {
        return;
    }
    uint32_t end = held_end(toy, transfer->job, sequence->planned_count, sequence->token_count - 1);
    uint32_t split = (uint32_t)round_down(toy_random(toy, end + 1), TOY_BLOCK_TOKENS);
    if (split > sequence->planned_count && split < end && toy_random(toy, 2) == 0) {
        scheduler_expect_back(sequence, split, end);
    } else if (end > sequence->planned_count) {
        scheduler_expect_layers(sequence, end);
    }
    transfer->table = table_of(sequence);
}

static void end_restore(struct toy *toy, struct toy_transfer transfer, bool fails)
{
    struct toy_job *job = transfer.job;
    struct sequence *sequence = &job->sequence;
    bool is_back = sequence->coming.stage == COMING_BACK;
    uint32_t first = is_back ? sequence->coming.first_token : sequence->planned_count;
    uint32_t most = is_back ? sequence->coming.end_token : sequence->token_count - 1;
    uint32_t end = held_end(toy, job, first, fails ? toy_random(toy, most + 1) : most);
    if (is_back) {
        check_table(&transfer.table, sequence, most);
        assert_true(sequence->planned_count <= first);
        toy->back_count += end - first;
    }
    for (uint32_t at = first; at < end; at++) {
        *page_place(toy, sequence, at) = true_kv(job, at);
    }
    bool expects_more = sequence->is_handed_over && toy_random(toy, PERCENT) < toy->delay_percent;
    sequence->is_held = expects_more;
    scheduler_restored(&toy->scheduler, sequence,
                       (struct restored){.end_token = end, .expects_more = expects_more});
}

static void poll_transfers(struct toy *toy)
{
    for (struct toy_job *job = toy->jobs; job < toy->jobs + toy->job_count; job++) {
        job->sequence.is_held =
            job->sequence.is_held && toy_random(toy, PERCENT) < toy->delay_percent;
    }
    struct buffer polled = toy->transfers;
    toy->transfers = (struct buffer){0};
    for (size_t i = 0; i < BUFFER_COUNT(polled, struct toy_transfer); i++) {
        struct toy_transfer transfer = ((struct toy_transfer *)polled.data)[i];
        bool fails = toy_random(toy, PERCENT) < toy->failure_percent;
        if (toy_random(toy, PERCENT) < toy->delay_percent) {
            if (transfer.end_token == 0) {
                begin_overlap(toy, &transfer);
            }
            BUFFER_PUSH(&toy->transfers, transfer);
        } else if (transfer.end_token == 0) {
            end_restore(toy, transfer, fails);
        } else {
            check_saved(toy, transfer, !fails);
            scheduler_saved(&toy->scheduler, &transfer.job->sequence, transfer.first_token,
                            !fails        ? KVF_OK
                            : toy->purges ? KVF_PURGED
                                          : KVF_TIMEOUT);
        }
    }
    buffer_free(&polled);
}

// ---- Jobs ----

static void emit(void *context, struct sequence *sequence, const struct drawn *drawn,
                 enum finish finish)
{
    struct toy *toy = context;
    struct toy_job *job = (struct toy_job *)sequence;
    assert_int_equal(job->finish, FINISH_NONE);
    if (drawn) {
        assert_int_equal(drawn->token, job->expected[job->seen_count++]);
        assert_int_equal(finish != FINISH_NONE, job->seen_count == job->expected_count);
    }
    job->finish = finish;
    job->cached = sequence->cached;
    if (finish != FINISH_NONE) {
        job->end_rank = toy->ended_count++;
    }
}

static void forget(void *context, struct sequence *sequence)
{
    struct toy_job *job = (struct toy_job *)sequence;
    assert_true(job->finish != FINISH_NONE && !job->is_forgotten);
    job->is_forgotten = true;
    sequence_free(sequence);
}

struct toy_job *toy_submit(struct toy *toy, uint32_t text, struct job_params params)
{
    struct toy_job *job = &toy->jobs[toy->job_count++];
    job->salt_hash = params.cache_salt ? params.cache_salt[0] : 0;
    for (uint32_t i = 0; i < params.token_count; i++) {
        job->expected[i] =
            i == 0 ? TOY_VOCABULARY + text : (uint32_t)(noise_bits(text, i) % TOY_VOCABULARY);
    }
    uint32_t count = job->seen_count = params.token_count;
    for (bool stops = false; !stops && count < params.token_count + params.max_tokens; count++) {
        job->expected[count] = next_token(true_kv(job, count - 1), job->expected[count - 1]);
        stops = params.stop_token_count > 0 && job->expected[count] == params.stop_tokens[0];
    }
    job->expected_count = count;
    params.tokens = job->expected;
    params.sampling.repetition_penalty = 1;
    assert_ok(sequence_init(&job->sequence, &params, NULL, 0, TOY_BLOCK_TOKENS));
    scheduler_add(&toy->scheduler, &job->sequence);
    return job;
}

void toy_open(struct toy *toy)
{
    toy->params.chunk_tokens = TOY_CHUNK_TOKENS;
    toy->params.hooks = (struct scheduler_hooks){
        toy,    toy->has_tiers ? start_restore : NULL, toy->has_tiers ? start_save : NULL, emit,
        forget,
    };
    assert_ok(scheduler_open(&toy->scheduler, &toy->params));
}

void toy_close(struct toy *toy)
{
    for (uint32_t i = 0; i < toy->job_count; i++) {
        assert_true(toy->jobs[i].is_forgotten);
    }
    assert_int_equal(toy->scheduler.pool.free_count, toy->params.block_count);
    assert_int_equal(toy->scheduler.leaving_count, 0);
    scheduler_close(&toy->scheduler);
    buffer_free(&toy->transfers);
}

static void check_plan(struct toy *toy, const struct schedule *step)
{
    assert_in_range(step->row_count, step->work_count, toy->params.max_rows);
    assert_in_range(step->work_count, 0, toy->params.max_sequences);
    for (const struct work *work = step->works; work < step->works + step->work_count; work++) {
        assert_in_range(work->draw_count, 0, 1 + toy->params.max_drafts);
        if (sequence_has_penalties(work->sequence)) {
            assert_true(work->input_draw == NO_DRAW && work->draw_count <= 1);
        }
        toy->ahead_count += work->input_draw != NO_DRAW;
    }
}

static void hand_load_to_step(struct toy *toy, const struct sequence *overlapping)
{
    struct toy_transfer *transfers = toy->transfers.data;
    size_t kept = 0;
    for (size_t i = 0; i < BUFFER_COUNT(toy->transfers, struct toy_transfer); i++) {
        transfers[kept] = transfers[i];
        kept += transfers[i].end_token != 0 || &transfers[i].job->sequence != overlapping;
    }
    toy->transfers.size = kept * sizeof *transfers;
}

const struct schedule *toy_round(struct toy *toy)
{
    struct toy_step *step = &toy->steps[toy->launched_count % 2];
    step->schedule = (struct schedule){.works = step->works};
    scheduler_admit(&toy->scheduler);
    poll_transfers(toy);
    if (scheduler_can_plan(&toy->scheduler)) {
        scheduler_plan(&toy->scheduler, &step->schedule);
        check_plan(toy, &step->schedule);
    }
    for (uint32_t i = 0; i < step->schedule.work_count; i++) {
        step->tables[i] = table_of(step->works[i].sequence);
    }
    hand_load_to_step(toy, step->schedule.overlapping);
    bool launches = step->schedule.work_count > 0;
    toy->launched_count += launches;
    if (toy->launched_count - toy->completed_count > (launches && toy->plans_ahead)) {
        complete_step(toy);
    }
    return &step->schedule;
}

void toy_run_until_idle(struct toy *toy)
{
    const struct scheduler *scheduler = &toy->scheduler;
    for (int round = 0;
         scheduler->waiting_count + scheduler->active_count + scheduler->leaving_count > 0;
         round++) {
        assert_true(round < MOST_ROUNDS);
        toy_round(toy);
    }
}
