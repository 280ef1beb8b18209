#!/usr/bin/env bash
# Asks about a document twice: cold, and then in a new process, from the disk tier.
# usage: tools/demo.sh [FLAGS OF kvferry serve], with $KVFERRY_MODEL for another chat model
set -euo pipefail
export LC_ALL=C KVFERRY_MODEL=${KVFERRY_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
kvferry=${KVFERRY_COMMAND:-$(dirname "${BASH_SOURCE[0]}")/../build/kvferry}
log_days=${KVFERRY_DEMO_DAYS:-50}
question="What is the name of the harbour master's cat?"

folder=$(mktemp -d)
server=
trap '[[ -z $server ]] || { kill "$server" 2>/dev/null; wait; }; rm -rf "$folder"' EXIT

# The log of an imaginary ferry, with one fact to find.
document() {
    local ports=("Alder Quay" "Brine Point" "Cobble Bay" "Dunlin Island" "Eel Sound" "Fern Head")
    local cargoes=(apples timber wool flour slate "lamp oil" rope)
    local skies=(clear foggy windy wet calm) day
    echo "The log of the island ferry"
    for ((day = 1; day <= log_days; day++)); do
        echo "Day $day. The morning was ${skies[day % 5]}. The ferry sailed to ${ports[day % 6]}" \
            "with $((10 + day * 37 % 80)) passengers and a load of ${cargoes[day % 7]}." \
            "The crossing took $((25 + day * 13 % 45)) minutes."
        if ((day == log_days * 9 / 10)); then
            echo "The harbour master has a cat. The name of the cat is Marmalade."
        fi
    done
}

# The server's log says which port it took. Until then it is shown, for a download's progress.
start_server() {
    : >"$folder/log"
    "$kvferry" serve --port 0 --served-model-name demo --ram 512MiB --disk "$folder/disk" \
        --disk-size 512MiB "$@" 2>>"$folder/log" &
    server=$!
    local line url_pattern='serving demo on (http://[^ ]+)'
    while IFS= read -r line; do
        echo "  $line" >&2
        if [[ $line =~ $url_pattern ]]; then
            url=${BASH_REMATCH[1]}
            return
        fi
    done < <(tail --follow --lines +1 --sleep-interval 0.05 --pid "$server" "$folder/log")
    server=
    echo "The demo failed: the server did not start." >&2
    exit 1
}

stop_server() {
    kill "$server"
    wait "$server"
    server=
}

# Leaves the reply in a file, and prints the seconds that it took.
chat() {
    jq -n --arg content "$(document)"$'\n\n'"Question: $question" --argjson most "$1" \
        '{model: "demo", messages: [{role: "user", $content}], temperature: 0, max_tokens: $most}' |
        curl --silent --show-error --fail-with-body --noproxy '*' --output "$folder/reply" \
            --write-out '%{time_total}' --header 'Content-Type: application/json' --data @- \
            "$url/v1/chat/completions" || { cat "$folder/reply" >&2; exit 1; }
}

ask() {
    seconds=$(chat 1)
    disk_tokens=$(jq .usage.prompt_tokens_details.disk_tokens "$folder/reply")
    echo
    echo "  tokens from disk     $disk_tokens of $(jq .usage.prompt_tokens "$folder/reply")"
    printf '  time to first token  %.0f ms\n' "${seconds}e3"
    chat 32 >/dev/null
    echo "  answer               $(jq -r '.choices[0].message.content' "$folder/reply")"
}

printf "%s reads a ferry's log.\nQuestion: %s\n\nCold\n" "$KVFERRY_MODEL" "$question"
start_server "$@"
ask
cold_seconds=$seconds
stop_server

printf '\nIn a new process\n'
start_server "$@"
ask
stop_server
if ((disk_tokens == 0)); then
    echo "The demo failed: the second process restored nothing." >&2
    exit 1
fi
printf '\nThe first token came %.0f times sooner.\n' "$(jq -n "$cold_seconds / $seconds")"
