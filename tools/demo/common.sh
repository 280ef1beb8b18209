# What the demos share: a document, servers that end with the script, and a question to them.
# shellcheck shell=bash
set -euo pipefail
export LC_ALL=C KVFERRY_MODEL=${KVFERRY_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
kvferry=${KVFERRY_COMMAND:-$(dirname "${BASH_SOURCE[0]}")/../../build/kvferry}
log_days=${KVFERRY_DEMO_DAYS:-50}

folder=$(mktemp -d)
servers=()
trap '((${#servers[@]} == 0)) || { kill "${servers[@]}" 2>/dev/null; wait; }; rm -rf "$folder"' EXIT

fail() {
    echo "The demo failed: $*" >&2
    exit 1
}

# The log of an imaginary ferry, with one fact to find.
document() {
    local ports=("Alder Quay" "Brine Point" "Cobble Bay" "Dunlin Island" "Eel Sound" "Fern Head")
    local cargoes=(apples timber wool flour slate "lamp oil" rope)
    local skies=(clear foggy windy wet calm) day
    echo "The log of the $1 ferry"
    for ((day = 1; day <= log_days; day++)); do
        echo "Day $day. The morning was ${skies[day % 5]}. The ferry sailed to ${ports[day % 6]}" \
            "with $((10 + day * 37 % 80)) passengers and a load of ${cargoes[day % 7]}." \
            "The crossing took $((25 + day * 13 % 45)) minutes."
        if ((day == log_days * 9 / 10)); then
            echo "The harbour master has a cat. The name of the cat is Marmalade."
        fi
    done
}

# usage: start_server NAME COMMAND FLAG...
# It sets $url from the server's log, which is shown until then, for a download's progress.
start_server() {
    local log=$folder/$1.log line url_pattern=' on (http://[^ ]+)'
    : >"$log"
    "$kvferry" "${@:2}" --port 0 2>>"$log" &
    servers+=($!)
    while IFS= read -r line; do
        echo "  $line" >&2
        if [[ $line =~ $url_pattern ]]; then
            url=${BASH_REMATCH[1]}
            return
        fi
    done < <(tail --follow --lines +1 --sleep-interval 0.05 --pid "${servers[-1]}" "$log")
    fail "a server did not start."
}

# The last to start stops first.
stop_servers() {
    while ((${#servers[@]} > 0)); do
        kill "${servers[-1]}"
        wait "${servers[-1]}"
        unset 'servers[-1]'
    done
}

# usage: chat TEXT MOST_TOKENS
# It asks the last server, and prints the seconds that it took.
chat() {
    jq -n --arg content "$1" --argjson most "$2" \
        '{model: "demo", messages: [{role: "user", $content}], temperature: 0, max_tokens: $most}' |
        curl --silent --show-error --fail-with-body --noproxy '*' --output "$folder/reply" \
            --write-out '%{time_total}' --header 'Content-Type: application/json' --data @- \
            "$url/v1/chat/completions" || fail "$(cat "$folder/reply")"
}

# Prints a part of the last reply.
reply() {
    jq --raw-output "$1" "$folder/reply"
}
