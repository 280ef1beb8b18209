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

static uint64_t kv_in(uint32_t table, uint64_t kv)
{
    return kv + table;
}

static struct toy_table table_of(const struct sequence *sequence)
{
    struct toy_table table = {.far_count = sequence->far_count};
    memset(table.blocks, KVF_NO_BLOCK, sizeof table.blocks);
    for (uint32_t i = 0; i < sequence->shape->table_count; i++) {
        memcpy(table.blocks[i], sequence_table(sequence, i),
               sequence->block_count * sizeof(int32_t));
    }
    return table;
}

static bool has_page(const struct toy_table *tables, uint32_t table, uint32_t position)
{
    return tables->blocks[table][position / TOY_BLOCK_TOKENS] != KVF_NO_BLOCK;
}

// The sequence must still have the block that it had.
static uint64_t *page_place(struct toy *toy, const struct sequence *sequence,
                            const struct toy_table *tables, uint32_t table, uint32_t position)
{
    int32_t block = tables->blocks[table][position / TOY_BLOCK_TOKENS];
    assert_int_not_equal(block, KVF_NO_BLOCK);
    assert_in_range(position / TOY_BLOCK_TOKENS + 1, 1, sequence->block_count);
    assert_int_equal(block, sequence_table(sequence, table)[position / TOY_BLOCK_TOKENS]);
    return &toy->pages[block * TOY_BLOCK_TOKENS + position % TOY_BLOCK_TOKENS];
}

static uint32_t first_seen(const struct toy *toy, uint32_t table, uint32_t position)
{
    uint32_t window = toy->shape.window_tokens[table];
    return window == 0 ? 0 : position - MIN(position, window - 1);
}

static uint64_t *store_place(struct toy *toy, uint64_t kv)
{
    return &toy->store[kv % TOY_STORE_PLACES];
}

// As the library does, a load fills every block that it is given, and those of a window must be.
static void write_range(struct toy *toy, struct toy_transfer load, bool is_right)
{
    for (uint32_t at = load.first_token; at < load.end_token; at++) {
        for (uint32_t table = 0; table < toy->shape.table_count; table++) {
            uint32_t vouched =
                (uint32_t)round_down(first_seen(toy, table, load.end_token), TOY_CHUNK_TOKENS);
            if (at >= vouched) {
                *page_place(toy, &load.job->sequence, &load.table, table, at) =
                    is_right ? kv_in(table, true_kv(load.job, at)) : 0;
                toy->loaded_count += is_right;
            } else {
                assert_false(has_page(&load.table, table, at));
            }
        }
    }
}

// ---- The device, which does a step's work at the last moment ----

static void write_kv(struct toy *toy, const struct work *work, const struct toy_table *tables,
                     const struct drawn *previous, uint32_t *tokens, bool is_void)
{
    const struct toy_job *job = (const struct toy_job *)work->sequence;
    uint64_t kv = work->first_token > 0 ? true_kv(job, work->first_token - 1) : job->salt_hash;
    for (uint32_t at = work->first_token; at < work->first_token + work->row_count; at++) {
        tokens[at] = work->input_draw == NO_DRAW ? job->sequence.tokens[at]
                                                 : previous[work->input_draw].token;
        kv = noise_bits(kv, tokens[at]);
        for (uint32_t table = 0; table < toy->shape.table_count; table++) {
            *page_place(toy, &job->sequence, tables, table, at) = is_void ? 0 : kv_in(table, kv);
        }
    }
}

static void attend_and_draw(struct toy *toy, const struct work *work,
                            const struct toy_table *tables, const uint32_t *tokens,
                            struct drawn *drawn)
{
    const struct toy_job *job = (const struct toy_job *)work->sequence;
    uint64_t kv = job->salt_hash;
    for (uint32_t at = 0; at < work->first_token; at++) {
        kv = noise_bits(kv, job->expected[at]);
        for (uint32_t table = 0; table < toy->shape.table_count; table++) {
            if (toy->shape.window_tokens[table] == 0 && at < tables->far_count) {
                assert_true(job->was_stored[at]);
            } else if (at >= first_seen(toy, table, work->first_token)) {
                assert_true(*page_place(toy, work->sequence, tables, table, at) ==
                            kv_in(table, kv));
            }
        }
    }
    for (uint32_t i = 0; i < work->draw_count; i++) {
        uint32_t at = work->first_token + work->row_count - work->draw_count + i;
        drawn[work->first_draw + i].token =
            next_token(*page_place(toy, work->sequence, tables, 0, at), tokens[at]);
    }
}

// Returns where the load of the step's overlapping sequence has ended: 0 if it failed.
static uint32_t load_layers(struct toy *toy, struct toy_transfer load)
{
    if (toy_random(toy, PERCENT) < toy->failure_percent) {
        toy->void_count++;
        return 0;
    }
    write_range(toy, load, true);
    return load.end_token;
}

static void complete_step(struct toy *toy)
{
    struct toy_step *step = &toy->steps[toy->completed_count++ % 2];
    struct schedule *schedule = &step->schedule;
    uint32_t loaded_end = schedule->overlapping ? load_layers(toy, step->load) : 0;
    schedule->lost_keys = schedule->streaming && schedule->streaming->far_count > 0 &&
                          toy_random(toy, PERCENT) < toy->loss_percent;
    const struct toy_step *previous = &toy->steps[toy->completed_count % 2];
    uint32_t tokens[TOY_MAX_JOBS][TOY_MAX_TOKENS];
    bool are_void[TOY_MAX_JOBS] = {false};
    for (uint32_t i = 0; i < schedule->work_count; i++) {
        const struct sequence *sequence = step->works[i].sequence;
        are_void[i] = (sequence == schedule->overlapping && loaded_end == 0) ||
                      (sequence == schedule->streaming && schedule->lost_keys);
        write_kv(toy, &step->works[i], &step->tables[i], previous->drawn, tokens[i], are_void[i]);
    }
    for (uint32_t i = 0; i < schedule->work_count; i++) {
        if (!are_void[i]) {
            attend_and_draw(toy, &step->works[i], &step->tables[i], tokens[i], step->drawn);
        }
    }
    if (schedule->overlapping) {
        scheduler_restored(
            &toy->scheduler, schedule->overlapping,
            (struct restored){.end_token = loaded_end, .expects_more = loaded_end == 0});
    }
    scheduler_complete(&toy->scheduler, schedule, step->drawn);
}

// ---- The tiers ----

// It takes whole chunks, and passes over what a sliding table lacks.
static void check_saved(struct toy *toy, struct toy_transfer save, bool keeps)
{
    for (uint32_t at = (uint32_t)round_down(save.first_token, TOY_CHUNK_TOKENS);
         at < save.end_token; at++) {
        uint64_t kv = true_kv(save.job, at);
        for (uint32_t table = 0; table < toy->shape.table_count; table++) {
            if (toy->shape.window_tokens[table] > 0 && !has_page(&save.table, table, at)) {
                continue;
            }
            assert_true(*page_place(toy, &save.job->sequence, &save.table, table, at) ==
                        kv_in(table, kv));
            if (keeps) {
                *store_place(toy, kv_in(table, kv)) = kv_in(table, kv);
            }
        }
        save.job->was_stored[at] |= keeps;
    }
}

static bool start_save(void *context, struct sequence *sequence, uint32_t end_token)
{
    struct toy *toy = context;
    struct toy_transfer save = {(struct toy_job *)sequence, sequence->saved_count, end_token,
                                .table = table_of(sequence)};
    check_saved(toy, save, false);
    BUFFER_PUSH(&toy->transfers, save);
    return true;
}

// What it may write to is spoilt from the start.
static bool start_restore(void *context, struct sequence *sequence)
{
    struct toy *toy = context;
    struct toy_transfer load = {(struct toy_job *)sequence, sequence->planned_count,
                                sequence->token_count - 1, .is_restore = true,
                                .table = table_of(sequence)};
    if (!sequence_has_gaps(sequence)) {
        write_range(toy, load, false);
    }
    BUFFER_PUSH(&toy->transfers, load);
    return true;
}

static bool can_serve(struct toy *toy, const struct toy_job *job, uint32_t first, uint32_t end)
{
    uint64_t kv = job->salt_hash;
    for (uint32_t at = 0; at < end; at++) {
        kv = noise_bits(kv, job->expected[at]);
        for (uint32_t table = 0; at >= first && table < toy->shape.table_count; table++) {
            if (at >= round_down(first_seen(toy, table, end), TOY_CHUNK_TOKENS) &&
                *store_place(toy, kv_in(table, kv)) != kv_in(table, kv)) {
                return false;
            }
        }
    }
    return true;
}

static uint32_t held_end(struct toy *toy, const struct toy_job *job, uint32_t first, uint32_t most)
{
    while (most > first && !can_serve(toy, job, first, most)) {
        most--;
    }
    return MAX(first, most);
}

// A load that cannot be placed is left empty.
static void place(struct toy *toy, struct toy_transfer *load)
{
    struct sequence *sequence = &load->job->sequence;
    if (load->is_placed || !sequence_has_gaps(sequence)) {
        return;
    }
    load->is_placed = true;
    load->end_token = held_end(toy, load->job, load->first_token, load->end_token);
    if (sequence->state != SEQUENCE_RESTORING || load->end_token == load->first_token ||
        !scheduler_place_load(&toy->scheduler, sequence, load->end_token)) {
        load->first_token = load->end_token = 0;
        return;
    }
    load->first_token = MAX(load->first_token, sequence->far_count);
    load->table = table_of(sequence);
    write_range(toy, *load, false);
    memset(load->job->was_stored, true, load->end_token);
}

static void begin_overlap(struct toy *toy, struct toy_transfer *load)
{
    struct sequence *sequence = &load->job->sequence;
    if (sequence->state != SEQUENCE_RESTORING || sequence->coming.stage != COMING_NONE ||
        sequence->is_handed_over || sequence->is_long ||
        toy_random(toy, PERCENT) >= toy->overlap_percent) {
        return;
    }
    place(toy, load);
    uint32_t end = load->is_placed ? load->end_token
                                   : held_end(toy, load->job, load->first_token, load->end_token);
    uint32_t split = (uint32_t)round_down(toy_random(toy, end + 1), TOY_BLOCK_TOKENS);
    if (!load->is_placed && split > load->first_token && split < end && toy_random(toy, 2) == 0) {
        scheduler_expect_back(sequence, split, end);
        load->first_token = split;
        load->end_token = end;
    } else if (end > load->first_token) {
        scheduler_expect_layers(sequence, end);
        load->end_token = end;
    }
}

static void end_restore(struct toy *toy, struct toy_transfer load, bool fails)
{
    struct sequence *sequence = &load.job->sequence;
    place(toy, &load);
    if (load.is_placed) {
        load.end_token = fails ? 0 : load.end_token;
    } else {
        uint32_t most = fails ? toy_random(toy, load.end_token + 1) : load.end_token;
        load.end_token = held_end(toy, load.job, load.first_token, most);
    }
    if (sequence->coming.stage == COMING_BACK) {
        assert_true(sequence->planned_count <= load.first_token);
        toy->back_count += load.end_token - load.first_token;
    }
    write_range(toy, load, true);
    bool may_go_on = !load.is_placed || load.end_token == 0;
    bool expects_more =
        may_go_on && sequence->is_handed_over && toy_random(toy, PERCENT) < toy->delay_percent;
    sequence->is_held = expects_more;
    scheduler_restored(
        &toy->scheduler, sequence,
        (struct restored){.end_token = load.end_token, .expects_more = expects_more});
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
            if (transfer.is_restore) {
                begin_overlap(toy, &transfer);
            }
            BUFFER_PUSH(&toy->transfers, transfer);
        } else if (transfer.is_restore) {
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
    assert_ok(sequence_init(&job->sequence, &params, NULL, 0, &toy->shape));
    scheduler_add(&toy->scheduler, &job->sequence);
    return job;
}

void toy_open(struct toy *toy)
{
    toy->shape.block_tokens = TOY_BLOCK_TOKENS;
    toy->shape.chunk_tokens = TOY_CHUNK_TOKENS;
    toy->shape.table_count = MAX(toy->shape.table_count, 1);
    toy->params.shape = &toy->shape;
    toy->params.max_long_rows =
        toy->params.max_long_rows ? toy->params.max_long_rows : toy->params.max_rows;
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

static void hand_load_to_step(struct toy *toy, struct toy_step *step)
{
    struct toy_transfer *transfers = toy->transfers.data;
    size_t kept = 0;
    for (size_t i = 0; i < BUFFER_COUNT(toy->transfers, struct toy_transfer); i++) {
        bool is_its =
            transfers[i].is_restore && &transfers[i].job->sequence == step->schedule.overlapping;
        *(is_its ? &step->load : &transfers[kept++]) = transfers[i];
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
    hand_load_to_step(toy, step);
    toy->most_used_blocks =
        MAX(toy->most_used_blocks, toy->params.block_count - toy->scheduler.pool.free_count);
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
