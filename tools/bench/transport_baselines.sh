#!/usr/bin/env bash
# What `kvferry bench transport` is held against: each library's own benchmark, Valkey GETs, and
# Mooncake and NIXL if `python3` has mooncake-transfer-engine and nixl-cu12.
# Prints GB/s, the median of three runs. Those programs listen on every interface, so they get a
# network namespace with nothing but loopback.
#
# The libraries' benchmarks reuse one buffer. With 2 MiB messages it stays in the processor's cache,
# like the figure "one buffer". With 1 GiB messages it cannot, like the figure "2 MiB pieces".
set -euo pipefail
if [[ ${1:-} != --inside ]]; then
    exec unshare --net --map-root-user "$0" --inside
fi
ip link set lo up

mib=$((1 << 20))
gib=$((1 << 30))

wait_for_port() {
    for _ in $(seq 600); do
        [[ -z $(ss -Hltn "sport = :$1") ]] || return 0
        sleep 0.05
    done
    echo "nothing listens on port $1" >&2
    return 1
}

# LANE BYTES COUNT
ucx() {
    local settings=(UCX_TLS="posix,cma" UCX_CMA_SEG_SIZE=4m)
    if [[ $1 == tcp ]]; then
        settings=(UCX_TLS=tcp UCX_NET_DEVICES=lo UCX_TCP_TX_SEG_SIZE=256k UCX_TCP_RX_SEG_SIZE=256k)
    fi
    # It never writes what it sends, which would all be the kernel's one page of zeros. These make
    # malloc fill the buffers, on huge pages like a pool's.
    settings+=(UCX_ALLOC_PRIO=heap MALLOC_PERTURB_=1 GLIBC_TUNABLES=glibc.malloc.hugetlb=1)
    env "${settings[@]}" timeout 120 ucx_perftest -p 13337 >/dev/null &
    wait_for_port 13337
    env "${settings[@]}" timeout 120 ucx_perftest 127.0.0.1 -p 13337 -t tag_bw -s "$2" -n "$3" -w 2 -O 16 -f |
        awk -v mib=$mib 'END { print $6 * mib / 1e9 }'
    wait $!
}

# PROVIDER BYTES COUNT
libfabric() {
    local flags=(-p "$1" -e rdm -S "$2" -I "$3")
    timeout 120 fi_pingpong "${flags[@]}" -B 13338 >/dev/null &
    wait_for_port 13338
    timeout 120 fi_pingpong "${flags[@]}" -P 13338 127.0.0.1 | awk 'END { print $6 / 1e3 }'
    wait $!
}

# CONNECTIONS. 512 values of 2 MiB, which 6,000 random SETs all but surely fill.
valkey() {
    valkey-benchmark -p 13339 -t get -r 512 -n 1024 -c "$1" --csv |
        awk -F'"' -v mib=$mib '$2 == "GET" { print $4 * 2 * mib / 1e9 }'
}

# NAME [VARIABLE=VALUE...]
rival() {
    env NIXL_TELEMETRY_ENABLE=n "${@:2}" timeout 300 python3 "${0%/*}/transport_rivals.py" "$1" | tail -n 1
}

report() {
    local name=$1
    shift
    printf '%-48s %8.2f GB/s\n' "$name" "$(for _ in 1 2 3; do "$@"; done | sort -g | sed -n 2p)"
}

has() {
    command -v "$1" >/dev/null || { echo "skipping $1, which is not installed" >&2; return 1; }
}

has_module() {
    python3 -c "import $1" 2>/dev/null || { echo "skipping $1, which python3 cannot import" >&2; return 1; }
}

if has ucx_perftest; then
    for lane in tcp shm; do
        report "ucx_perftest tag_bw, $lane, 2 MiB messages" ucx $lane $((2 * mib)) 1024
        report "ucx_perftest tag_bw, $lane, 1 GiB messages" ucx $lane $gib 3
    done
fi
if has fi_pingpong; then
    for provider in net shm; do
        report "fi_pingpong, $provider, 2 MiB messages" libfabric $provider $((2 * mib)) 512
        report "fi_pingpong, $provider, 1 GiB messages" libfabric $provider $gib 3
    done
fi
if has_module mooncake.engine; then
    report "Mooncake, tcp" rival mooncake MC_FORCE_TCP=1 MC_LOG_LEVEL=ERROR
    report "Mooncake, tcp, 2 MiB slices" rival mooncake MC_FORCE_TCP=1 MC_LOG_LEVEL=ERROR MC_TCP_SLICE_SIZE=$((2 * mib))
fi
if has_module nixl_cu12; then
    tcp=(UCX_TLS=tcp UCX_NET_DEVICES=lo)
    report "NIXL, tcp" rival nixl "${tcp[@]}"
    report "NIXL, tcp, 256 KiB segments" rival nixl "${tcp[@]}" UCX_TCP_TX_SEG_SIZE=256k UCX_TCP_RX_SEG_SIZE=256k
    report "NIXL, shm" rival nixl UCX_TLS="posix,cma,tcp" UCX_NET_DEVICES=lo UCX_MM_ERROR_HANDLING=y
fi
if has valkey-server; then
    valkey-server --port 13339 --save '' >/dev/null &
    trap 'kill $!' EXIT
    wait_for_port 13339
    valkey-benchmark -p 13339 -t set -r 512 -n 6000 -c 1 -d $((2 * mib)) >/dev/null
    report "Valkey GET, 2 MiB values, 1 connection" valkey 1
    report "Valkey GET, 2 MiB values, 4 connections" valkey 4
fi
