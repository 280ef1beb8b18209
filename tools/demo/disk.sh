#!/usr/bin/env bash
# Asks about a document twice: cold, and then in a new process, from the disk tier.
# usage: tools/demo/disk.sh [FLAGS OF kvferry serve], with $KVFERRY_MODEL for another chat model
# shellcheck source=tools/demo/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
question="What is the name of the harbour master's cat?"
prompt="$(document island)"$'\n\n'"Question: $question"

start_and_ask() {
    start_server engine serve --served-model-name demo --ram 512MiB --disk "$folder/disk" \
        --disk-size 512MiB "$@"
    seconds=$(chat "$prompt" 1)
    disk_tokens=$(reply .usage.prompt_tokens_details.disk_tokens)
    echo
    echo "  tokens from disk     $disk_tokens of $(reply .usage.prompt_tokens)"
    printf '  time to first token  %.0f ms\n' "${seconds}e3"
    chat "$prompt" 32 >/dev/null
    echo "  answer               $(reply '.choices[0].message.content')"
    stop_servers
}

printf "%s reads a ferry's log.\nQuestion: %s\n\nCold\n" "$KVFERRY_MODEL" "$question"
start_and_ask "$@"
cold_seconds=$seconds

printf '\nIn a new process\n'
start_and_ask "$@"
((disk_tokens > 0)) || fail "the second process restored nothing."
printf '\nThe first token came %.0f times sooner.\n' "$(jq -n "$cold_seconds / $seconds")"
