#!/usr/bin/env bash
# Shows that the simulation can fail: plants one bug at a time in a copy of the tree, and expects
# some seed to catch it.
#
# usage: tests/simulation/plant_bugs.sh [NAME...]
set -euo pipefail

tree=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
wanted=("$@")
seeds=1-5000
escaped=0
planted=0

copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
git -C "$tree" ls-files -z --cached --others --exclude-standard | tar -C "$tree" --null -T - -c | tar -C "$copy" -x
cd "$copy"
cmake -B build -G Ninja -DKVFERRY_TESTS=ON -DKVFERRY_CUDA=OFF >/dev/null

# plant NAME FILE RIGHT WRONG [RIGHT WRONG]...
plant() {
    local name=$1 file=$2 original changed report
    [[ ${#wanted[@]} == 0 || " ${wanted[*]} " == *" $name "* ]] || return 0
    original=$(<"$file")
    changed=$original
    shift 2
    while (($# > 0)); do
        [[ $changed == *"$1"* ]] || { echo "$name: $file no longer has '$1'" >&2; exit 2; }
        changed=${changed/"$1"/"$2"}
        shift 2
    done
    printf '%s\n' "$changed" >"$file"
    cmake --build build --target simulate >build/log || { cat build/log >&2; exit 2; }
    planted=$((planted + 1))
    if report=$(build/simulate --seeds "$seeds" --most-failures 1 2>&1); then
        printf '%-28s ESCAPED seeds %s\n' "$name" "$seeds"
        escaped=$((escaped + 1))
    else
        printf '%-28s caught by seed %s: %s\n' "$name" "$(sed -n 's/.*--seeds \([0-9]*\).*/\1/p' <<<"$report")" \
            "$(sed -n 's/.*FAILED: //p' <<<"$report")"
    fi
    printf '%s\n' "$original" >"$file"
}

plant data-not-synced kvstore/disk/io.c \
    'fdatasync(io->data_fd) != 0' 'false'
plant flush-before-commit kvstore/disk/barriers.c \
    'commits_done >= barrier->commits[i]' 'commits_done + 1 >= barrier->commits[i]'
plant publish-after-purge kvstore/core/reserve.c \
    'request->generation <' 'UINT64_MAX - request->generation <'
plant purge-not-sent-to-latecomers kvstore/peers/purges.c \
    'rules[i].shared_generation != 0 &&' 'false &&'
plant checksum-without-identity kernels/kv/shard.c \
    'XXH3_64bits(&input, sizeof input)' '0' 'memcmp(shard, &header, sizeof header)' 'memcmp(shard, &header, 4)'
plant chunk-left-pinned kvstore/disk/tier.c \
    'if (job->chunk) {' 'if (job->chunk && job->error == 0) {'
plant lease-never-expires kvstore/handoff/leases.c \
    'if (now_ns < expiry_ns) {' 'if (lease->manifest.keys) { return NO_DEADLINE; } else {'
plant deadline-not-watched connectors/transfer/progress.c \
    'link_wake_by(client, op->deadline_ns);' ''
plant released-while-copying connectors/transfer/progress.c \
    'op->active_count == 0 && !op->is_released' '!op->is_released'
plant leak-when-out-of-memory kvstore/peers/part.c \
    $'buffer_free(&part->runs);\n        free(part);' 'free(part);'
plant write-dropped-for-memory kvstore/disk/writes.c \
    'if (status == KVF_NO_MEMORY) {' 'if (false) {'
plant error-told-to-one-flush kvstore/disk/barriers.c \
    '!= barrier->seen_write_errors' '!= barrier->session->seen_write_errors'
plant flush-past-a-silent-drive kvstore/disk/barriers.c \
    'has_stranded_write(disk) ||' '(has_stranded_write(disk) && false) ||'
plant peer-never-tried-again kvstore/peers/peers.c \
    'peer->retry_ns = deadline_after_ms(peer->pause_ms);' 'peer->retry_ns = NO_DEADLINE;'

((planted > 0)) || { echo "There is no bug of that name." >&2; exit 2; }
((escaped == 0))
