#!/usr/bin/env bash
# Two nodes and a router on loopback: one prefills with three ranks, and the other decodes with one.
# usage: tools/demo/cluster.sh [FLAGS OF kvferry serve, for both]
KVFERRY_DEMO_DAYS=${KVFERRY_DEMO_DAYS:-30}
# shellcheck source=tools/demo/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
node=(serve --served-model-name demo --ram 512MiB --kv-blocks 1024 --max-num-seqs 4 --share-gpus
    --listen 127.0.0.1:0 --net-devices lo "$@")

await_lines() {
    local tries
    for ((tries = 0; tries < 600; tries++)); do
        (($(grep -c "$2" "$folder/$1.log") < $3)) || return 0
        sleep 0.05
    done
    fail "the $1 never logged '$2'."
}

ask() {
    local seconds
    seconds=$(chat "$2"$'\n\n'"Question: $3" 24)
    printf '\n%s\n  question             %s\n' "$1" "$3"
    # shellcheck disable=SC2016 # the variables are jq's
    reply '.choices[0].message.content as $answer | .usage | .prompt_tokens as $all
        | .prompt_tokens_details |
        "  from the other node  \(.peer_tokens) of \($all) tokens",
        "  on the decode node   \(.cached_tokens - .peer_tokens) cached, \($all - .cached_tokens) computed",
        "  answer               \($answer | split("\n")[0])"'
    printf '  time                 %.0f ms\n' "${seconds}e3"
}

echo "The node that prefills, at TP 3"
start_server prefill "${node[@]}" --tp 3
prefill_url=$url

printf '\nThe node that decodes, at TP 1\n'
start_server decode "${node[@]}" --peers "$(sed -n 's/.*reach this node at //p' "$folder/prefill.log")"
await_lines decode 'is up' 1

printf '\nThe router\n'
start_server router route --prefill "$prefill_url" --decode "$url"
await_lines router 'is up' 2

cat_question="What is the name of the harbour master's cat?"
ask "A new document is prefilled on one node, and decoded on the other." "$(document island)" "$cat_question"
handed_tokens=$(reply .usage.prompt_tokens_details.peer_tokens)
ask "A second question on it goes straight to the node that decodes." "$(document island)" "What is the cat's name?"
ask "So does a short prompt." "Answer briefly." "What is the capital of France?"
ask "The next document crosses while it is still being prefilled." "$(document river)" "$cat_question"
stop_servers
((handed_tokens > 0)) || fail "nothing was handed over."
