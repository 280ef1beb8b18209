// Namespaces, keys and fingerprints. tests/python/test_formats.py holds keys to docs/formats.md.
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/digest.h"
#include "tests/support/harness.h"

enum {
    TOKENS = 40,
    CHUNK_TOKENS = 16
};

static const kvf_layer_spec plain_layer = {sizeof plain_layer, .head_count = 2, .entry_bytes = 64};
static const uint32_t tokens[TOKENS] = {1, 2, 3};

static kvf_namespace_params plain_params(void)
{
    return KVF_INIT(kvf_namespace_params, .fingerprint = {{1}}, .dtype = "bfloat16",
                    .layers = &plain_layer, .layer_count = 1, .chunk_tokens = CHUNK_TOKENS);
}

static kvf_digest id_of(kvf_namespace_params params)
{
    kvf_namespace *space = NULL;
    kvf_digest id;
    assert_ok(kvf_namespace_create(&params, &space));
    kvf_namespace_id(space, &id);
    kvf_namespace_free(space);
    return id;
}

static bool configs_agree(const char *first, const char *second)
{
    kvf_namespace_params params[] = {plain_params(), plain_params()};
    params[0].config_json = first;
    params[1].config_json = second;
    kvf_digest ids[] = {id_of(params[0]), id_of(params[1])};
    return digest_equal(&ids[0], &ids[1]);
}

static void assert_all_differ(const kvf_digest *digests, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        for (size_t j = 0; j < i; j++) {
            if (digest_equal(&digests[i], &digests[j])) {
                fail_msg("digests %zu and %zu are equal", j, i);
            }
        }
    }
}

static void all_that_affects_kv_changes_the_namespace(void **state)
{
    kvf_layer_spec layers[] = {plain_layer, plain_layer, plain_layer, plain_layer, plain_layer};
    layers[0].head_count = 4;
    layers[1].entry_bytes = 128;
    layers[2].key_scale = 0.5F;
    layers[3].value_scale = 0.5F;
    layers[4].attention = KVF_ATTENTION_SLIDING;
    layers[4].window_tokens = 8;
    kvf_namespace_params params[13];
    kvf_digest ids[COUNT_OF(params)];
    for (size_t i = 0; i < COUNT_OF(params); i++) {
        params[i] = plain_params();
        params[i].layers = i < COUNT_OF(layers) ? &layers[i] : &plain_layer;
    }
    params[5].fingerprint.bytes[31] = 1;
    params[6].dtype = "float16";
    params[7].chunk_tokens = 32;
    params[8].config_json = "{\"rope_theta\": 5e5}";
    params[9].opaque_layout = "tiles";
    params[11].dtype = params[12].dtype = "fp8_e4m3";
    params[11].config_json = "{\"torch_dtype\": \"float16\"}";
    params[12].config_json = "{\"torch_dtype\": \"bfloat16\"}";
    for (size_t i = 0; i < COUNT_OF(params); i++) {
        ids[i] = id_of(params[i]);
    }
    assert_all_differ(ids, COUNT_OF(ids));

    params[10].name = "another name";
    assert_memory_equal(id_of(params[10]).bytes, ids[10].bytes, KVF_DIGEST_BYTES);
}

static void spellings_of_one_config_agree(void **state)
{
    assert_true(configs_agree("{\"a\": 1, \"b\": {\"x\": 2, \"y\": 1e-05}}",
                              "\xef\xbb\xbf{\"b\": {\"y\": 0.00001, \"x\": 2.0},\r\n\"a\": 1}"));
    assert_true(configs_agree(
        NULL,
        "{\"transformers_version\": \"5\", \"_name_or_path\": \"/a\", \"dtype\": \"float16\"}"));
    assert_true(configs_agree(
        "{\"rope_theta\": 1e4, \"rope_scaling\": null}",
        "{\"rope_parameters\": {\"rope_theta\": 10000, \"rope_type\": \"default\"}}"));
    assert_true(configs_agree("{\"text_config\": {\"rope_theta\": 1, \"rope_scaling\": {\"type\": "
                              "\"yarn\", \"factor\": 4}}}",
                              "{\"text_config\": {\"rope_parameters\": {\"rope_type\": \"yarn\", "
                              "\"factor\": 4, \"rope_theta\": 1}}}"));
    assert_true(configs_agree("{\"limit\": [0, Infinity], \"s\": \"a \\\" NaN\"}",
                              "{\"s\": \"a \\\" NaN\", \"limit\": [0.0,Infinity]}"));
}

static void other_configs_differ(void **state)
{
    assert_false(configs_agree("{\"rope_theta\": 1e4}", "{\"rope_theta\": 1e5}"));
    assert_false(configs_agree("{\"rope_scaling\": {\"factor\": 4}}",
                               "{\"rope_scaling\": {\"factor\": 8}}"));
    assert_false(configs_agree("{}", "{\"a_key_of_tomorrow\": false}"));
    assert_false(configs_agree("{\"a\": [[1], 2]}", "{\"a\": [[1, 2]]}"));
    assert_false(configs_agree("{\"quantization_config\": {\"dtype\": \"int4\"}}",
                               "{\"quantization_config\": {\"dtype\": \"int8\"}}"));
    assert_false(configs_agree("{}", "{\"attn_logit_softcapping\": null}"));
    assert_false(
        configs_agree("{\"step\": 1798180044000000001}", "{\"step\": 1798180044000000002}"));
    assert_false(configs_agree("{\"architectures\": [\"A\"]}", "{\"architectures\": [\"B\"]}"));
    // Which of two values an engine obeys is not ours to guess.
    assert_false(configs_agree("{\"rope_theta\": 1, \"rope_parameters\": {\"rope_theta\": 2}}",
                               "{\"rope_theta\": 1, \"rope_parameters\": {\"rope_theta\": 3}}"));
}

static void a_wrong_namespace_is_refused_by_name(void **state)
{
    kvf_namespace *space = NULL;
    kvf_layer_spec layer = plain_layer;
    kvf_namespace_params params = plain_params();
    params.layers = &layer;
    layer.attention = KVF_ATTENTION_SLIDING;
    assert_error(kvf_namespace_create(&params, &space), KVF_INVALID, "layer 0: window_tokens");
    layer.attention = KVF_ATTENTION_STATE;
    assert_error(kvf_namespace_create(&params, &space), KVF_INVALID, "opaque_layout");
    layer.entry_bytes = 256 << 20;
    params.opaque_layout = "state";
    params.layers = (kvf_layer_spec[]){layer, layer, layer, layer};
    params.layer_count = 4;
    assert_error(kvf_namespace_create(&params, &space), KVF_UNSUPPORTED, "exceeds 1000 MiB");
    params = plain_params();
    params.config_json = "{\n\"a\": }";
    assert_error(kvf_namespace_create(&params, &space), KVF_INVALID, "line 2");
    params.dtype = "bf16";
    assert_error(kvf_namespace_create(&params, &space), KVF_INVALID, "dtype 'bf16'");
    params.chunk_tokens = 512;
    assert_error(kvf_namespace_create(&params, &space), KVF_INVALID, "chunk_tokens");
    params.fingerprint = (kvf_digest){0};
    assert_error(kvf_namespace_create(&params, &space), KVF_INVALID, "fingerprint");
}

static void free_prompt(void *prompt)
{
    kvf_prompt_free(prompt);
}

static kvf_prompt *make_empty_prompt(kvf_namespace_params space_params,
                                     const kvf_prompt_params *params)
{
    kvf_namespace *space = NULL;
    kvf_prompt *prompt = NULL;
    assert_ok(kvf_namespace_create(&space_params, &space));
    assert_ok(kvf_prompt_create(space, params, &prompt));
    kvf_namespace_free(space);
    defer(free_prompt, prompt);
    return prompt;
}

static kvf_prompt *make_prompt(const kvf_prompt_params *params)
{
    kvf_prompt *prompt = make_empty_prompt(plain_params(), params);
    assert_ok(kvf_prompt_append(prompt, tokens, TOKENS));
    return prompt;
}

static kvf_digest key_of(kvf_prompt *prompt, uint32_t end_token)
{
    kvf_digest key;
    assert_ok(kvf_prompt_key(prompt, end_token, &key));
    return key;
}

static void salt_tenant_adapter_and_images_change_the_keys(void **state)
{
    kvf_prompt *prompts[] = {
        make_prompt(NULL),
        make_prompt(&KVF_INIT(kvf_prompt_params, .salt = "ab")),
        make_prompt(&KVF_INIT(kvf_prompt_params, .tenant = "ab")),
        make_prompt(&KVF_INIT(kvf_prompt_params, .tenant = "a", .salt = "b")),
        make_prompt(&KVF_INIT(kvf_prompt_params, .adapter = "ab", .adapter_bytes = 2)),
        make_prompt(&KVF_INIT(kvf_prompt_params, .adapter = "ac", .adapter_bytes = 2)),
        make_prompt(NULL),
        make_prompt(NULL),
        make_prompt(NULL),
        make_prompt(NULL),
    };
    assert_ok(kvf_prompt_add_extra(prompts[6], 4, 8, "cat", 3));
    assert_ok(kvf_prompt_add_extra(prompts[7], 4, 8, "dog", 3));
    assert_ok(kvf_prompt_add_extra(prompts[8], 5, 8, "cat", 3));
    assert_ok(kvf_prompt_add_extra(prompts[9], 4, 9, "cat", 3));
    kvf_digest keys[COUNT_OF(prompts)];
    for (size_t i = 0; i < COUNT_OF(prompts); i++) {
        keys[i] = key_of(prompts[i], TOKENS);
    }
    assert_all_differ(keys, COUNT_OF(keys));
}

static void an_extra_changes_no_key_before_it_whenever_it_is_added(void **state)
{
    kvf_prompt *plain = make_prompt(NULL);
    kvf_prompt *early = make_prompt(NULL);
    kvf_prompt *late = make_prompt(NULL);
    assert_ok(kvf_prompt_add_extra(early, 20, 2, "a", 1));
    assert_ok(kvf_prompt_add_extra(early, 23, 2, "b", 1));
    key_of(late, TOKENS);
    assert_ok(kvf_prompt_add_extra(late, 23, 2, "b", 1));
    assert_ok(kvf_prompt_add_extra(late, 20, 2, "a", 1));
    for (uint32_t end = 0; end <= TOKENS; end++) {
        kvf_digest keys[] = {key_of(plain, end), key_of(early, end), key_of(late, end)};
        assert_true(digest_equal(&keys[1], &keys[2]));
        assert_int_equal(digest_equal(&keys[0], &keys[1]), end <= 20);
    }
    assert_error(kvf_prompt_key(plain, TOKENS + 1, &(kvf_digest){0}), KVF_INVALID,
                 "past the prompt");
}

static const kvf_digest foreign_keys[] = {{{1}}, {{2}}, {{3}}};

static kvf_digest last_foreign_key(kvf_namespace_params space_params,
                                   const kvf_prompt_params *params, size_t first, size_t end)
{
    kvf_prompt *prompt = make_empty_prompt(space_params, params);
    for (size_t i = first; i < end; i++) {
        assert_ok(kvf_prompt_append_keys(prompt, &foreign_keys[i], 1));
    }
    assert_int_equal(kvf_prompt_length(prompt), (end - first) * CHUNK_TOKENS);
    return key_of(prompt, kvf_prompt_length(prompt));
}

static void a_foreign_key_names_one_chunk_wherever_it_stands(void **state)
{
    kvf_digest alone = last_foreign_key(plain_params(), NULL, 2, 3);
    assert_memory_equal(last_foreign_key(plain_params(), NULL, 0, 3).bytes, alone.bytes,
                        KVF_DIGEST_BYTES);

    kvf_namespace_params other_weights = plain_params();
    other_weights.fingerprint.bytes[0]++;
    kvf_digest keys[] = {
        alone,
        foreign_keys[2],
        last_foreign_key(plain_params(), NULL, 1, 2),
        last_foreign_key(other_weights, NULL, 2, 3),
        last_foreign_key(plain_params(), &KVF_INIT(kvf_prompt_params, .tenant = "a"), 2, 3),
        last_foreign_key(plain_params(), &KVF_INIT(kvf_prompt_params, .salt = "a"), 2, 3),
        last_foreign_key(plain_params(),
                         &KVF_INIT(kvf_prompt_params, .adapter = "a", .adapter_bytes = 1), 2, 3),
    };
    assert_all_differ(keys, COUNT_OF(keys));
}

static void foreign_keys_mix_with_no_tokens_or_extras(void **state)
{
    assert_error(kvf_prompt_append_keys(make_prompt(NULL), foreign_keys, 1), KVF_INVALID,
                 "takes no keys");
    kvf_prompt *prompt = make_empty_prompt(plain_params(), NULL);
    assert_ok(kvf_prompt_add_extra(prompt, 0, 1, "a", 1));
    assert_error(kvf_prompt_append_keys(prompt, foreign_keys, 1), KVF_INVALID, "takes no keys");

    prompt = make_empty_prompt(plain_params(), NULL);
    assert_ok(kvf_prompt_append_keys(prompt, foreign_keys, 2));
    assert_error(kvf_prompt_append(prompt, tokens, 1), KVF_INVALID, "takes no tokens");
    assert_error(kvf_prompt_add_extra(prompt, 0, 1, "a", 1), KVF_INVALID, "takes no extras");
    assert_error(kvf_prompt_key(prompt, CHUNK_TOKENS + 1, &(kvf_digest){0}), KVF_INVALID,
                 "only whole chunks");
}

static void wrong_foreign_keys_leave_the_prompt_as_it_was(void **state)
{
    kvf_prompt *prompt = make_empty_prompt(plain_params(), NULL);
    assert_ok(kvf_prompt_append_keys(prompt, NULL, 0));
    assert_ok(kvf_prompt_append_keys(prompt, foreign_keys, 1));
    assert_error(kvf_prompt_append_keys(prompt, NULL, 1), KVF_INVALID, "NULL");
    assert_error(kvf_prompt_append_keys(prompt, foreign_keys, SIZE_MAX), KVF_INVALID, "at most");
    assert_error(kvf_prompt_append_keys(prompt, foreign_keys, 2), KVF_INVALID, "key 0 repeats");
    assert_error(kvf_prompt_append_keys(prompt, (kvf_digest[]){{{2}}, {{2}}}, 2), KVF_INVALID,
                 "key 1 repeats");
    assert_int_equal(kvf_prompt_length(prompt), CHUNK_TOKENS);
}

static kvf_digest fingerprint_of(const char *path)
{
    kvf_digest digest;
    assert_ok(kvf_fingerprint(path, &digest));
    return digest;
}

static struct path make_checkpoint(const char *name, const char *weights)
{
    struct path folder = path_format("%s/%s", world.directory.text, name);
    assert_ok(make_directories(folder.text));
    assert_ok(write_text_file(path_format("%s/model.safetensors", folder.text).text, weights));
    assert_ok(write_text_file(path_format("%s/README.md", folder.text).text, name));
    return folder;
}

static bool hash_is_cached(const char *folder)
{
    fingerprint_of(folder);
    return access(path_format("%s/kvferry/file-hashes", world.directory.text).text, F_OK) == 0;
}

// The new weights have the old ones' path, inode, size and modification time.
static void two_checkpoints_under_one_path_differ(void **state)
{
    struct path folder = make_checkpoint("model", "weights 1");
    struct path file = path_format("%s/model.safetensors", folder.text);
    kvf_digest digests[2] = {fingerprint_of(folder.text)};
    EVENTUALLY(hash_is_cached(folder.text))
        ;
    assert_memory_equal(fingerprint_of(folder.text).bytes, digests[0].bytes, KVF_DIGEST_BYTES);

    struct stat before;
    int fd = open(file.text, O_WRONLY);
    assert_int_equal(fstat(fd, &before), 0);
    assert_int_equal(pwrite(fd, "2", 1, 8), 1);
    assert_int_equal(futimens(fd, (struct timespec[]){before.st_atim, before.st_mtim}), 0);
    close(fd);
    digests[1] = fingerprint_of(folder.text);
    assert_all_differ(digests, COUNT_OF(digests));
    assert_memory_equal(fingerprint_of(make_checkpoint("elsewhere", "weights 2").text).bytes,
                        digests[1].bytes, KVF_DIGEST_BYTES);
}

static void a_hub_file_is_known_by_its_name(void **state)
{
    struct hasher hasher = hasher_start_plain();
    hasher_add(&hasher, "weights", strlen("weights"));
    kvf_digest content = hasher_finish(&hasher);
    struct path blob =
        path_format("%s/blobs/%s", world.directory.text, digest_to_hex(&content).text);
    struct path snapshot = path_format("%s/snapshot", world.directory.text);
    assert_ok(make_directories(path_parent(blob.text).text));
    assert_ok(make_directories(snapshot.text));
    assert_error(kvf_fingerprint(snapshot.text, &content), KVF_INVALID, "has no weights");
    assert_int_equal(symlink(blob.text, path_format("%s/model.safetensors", snapshot.text).text),
                     0);
    assert_error(kvf_fingerprint(snapshot.text, &content), KVF_IO_ERROR, "model.safetensors");

    assert_ok(write_text_file(blob.text, "never read"));
    assert_memory_equal(fingerprint_of(snapshot.text).bytes,
                        fingerprint_of(make_checkpoint("copy", "weights").text).bytes,
                        KVF_DIGEST_BYTES);

    kvf_digest direct = fingerprint_of(snapshot.text);
    assert_int_equal(rename(blob.text, path_format("%s/shared", world.directory.text).text), 0);
    assert_int_equal(symlink("../shared", blob.text), 0);
    assert_memory_equal(fingerprint_of(snapshot.text).bytes, direct.bytes, KVF_DIGEST_BYTES);
}

int main(int count, char **arguments)
{
    begin_tests(count, arguments);
    const struct CMUnitTest tests[] = {
        TEST(all_that_affects_kv_changes_the_namespace),
        TEST(spellings_of_one_config_agree),
        TEST(other_configs_differ),
        TEST(a_wrong_namespace_is_refused_by_name),
        TEST(salt_tenant_adapter_and_images_change_the_keys),
        TEST(an_extra_changes_no_key_before_it_whenever_it_is_added),
        TEST(a_foreign_key_names_one_chunk_wherever_it_stands),
        TEST(foreign_keys_mix_with_no_tokens_or_extras),
        TEST(wrong_foreign_keys_leave_the_prompt_as_it_was),
        TEST(two_checkpoints_under_one_path_differ),
        TEST(a_hub_file_is_known_by_its_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
