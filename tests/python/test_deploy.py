"""deploy/ agrees with the command: its flags, its metrics and how long it takes to stop."""

import json
import re
import shutil
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest
import yaml

import kvferry
from installed import TINY_MODEL
from routing import Router
from serving import Server
from support import DEADLINE_S, eventually, run

DEPLOY = Path(__file__).parents[2] / "deploy"
UNIT = (DEPLOY / "systemd/kvferry.service").read_text()
FLAG = r"(?<![\w-])--[a-z][a-z-]*"


def flags_of(command):
    return set(re.findall(rf"^  ({FLAG})", run(command, "--help").stdout, re.MULTILINE))


def pod_running(command):
    pods = [
        document["spec"]["template"]["spec"]
        for path in DEPLOY.glob("kubernetes/base/*.yaml")
        for document in yaml.safe_load_all(path.read_text())
        if "template" in document.get("spec", {})
    ]
    (pod,) = [pod for pod in pods if pod["containers"][0]["command"] == ["kvferry", command]]
    return pod


@pytest.mark.parametrize("command", ["store", "serve", "route"])
def test_flags_exist(command):
    pod = pod_running(command)
    assert {word.split("=")[0] for word in pod["containers"][0]["args"]} <= flags_of(command)
    assert pod["enableServiceLinks"] is False, "their variables would be read as flags"


def test_a_store_is_given_time_for_its_leases_and_then_for_its_flush():
    pod = pod_running("store")
    flags = dict(word.split("=", 1) for word in pod["containers"][0]["args"])
    assert pod["terminationGracePeriodSeconds"] * 1000 > 2 * int(flags["--flush-timeout-ms"])


def test_the_units_variables_exist():
    named = set(re.findall(r"KVFERRY_\w+", UNIT))
    assert named
    assert named <= set(re.findall(r"KVFERRY_\w+", run("store", "--help").stdout))


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="there is no systemd")
def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    path = tmp_path / "kvferry.service"
    path.write_text(UNIT.replace("ExecStart=kvferry", f"ExecStart={kvferry.command_path()}"))
    command = ["systemd-analyze", "verify", path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S)
    assert (done.returncode, path.name in done.stderr) == (0, False), done.stderr


def test_the_stores_flags_in_patches_and_alerts_exist():
    paths = [*DEPLOY.glob("kubernetes/rdma/*.yaml"), DEPLOY / "prometheus/alerts.yaml"]
    named = {flag for path in paths for flag in re.findall(FLAG, path.read_text())}
    assert named
    assert named <= flags_of("store")


def scrape_store(log, *flags):
    with open(log, "w") as file:
        process = subprocess.Popen([kvferry.command_path(), "store", *flags], stderr=file)

    def find_port():
        assert process.poll() is None, log.read_text()
        return re.search(r"metrics are on port (\d+)\s", log.read_text())

    try:
        eventually(find_port)
        url = f"http://127.0.0.1:{find_port()[1]}/metrics"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(url, timeout=DEADLINE_S) as answer:
            return answer.read().decode()
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def exported(folder):
    """The metrics of a store in a cluster, an engine and a router."""
    (folder / "config.json").write_text(json.dumps(TINY_MODEL))
    with socket.socket() as absent_etcd:
        absent_etcd.bind(("127.0.0.1", 0))
        flags = ["--socket", folder / "socket", "--ram", "4MiB", "--metrics", "0"]
        flags += ["--listen", "127.0.0.1:0"]
        flags += ["--etcd", f"http://127.0.0.1:{absent_etcd.getsockname()[1]}"]
        text = scrape_store(folder / "log", *flags)
    with (
        Server(folder, "--seeded-weights", "--no-tokenizer", "--no-store") as engine,
        Router([engine.url]) as router,
    ):
        return text + engine.request("/metrics")[1] + router.request("/metrics")[1]


def queries():
    groups = yaml.safe_load((DEPLOY / "prometheus/alerts.yaml").read_text())["groups"]
    dashboard = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
    yield from (rule["expr"] for group in groups for rule in group["rules"])
    yield from (each["expr"] for panel in dashboard["panels"] for each in panel.get("targets", []))
    yield from (variable["query"] for variable in dashboard["templating"]["list"])


def test_metrics_and_the_labels_that_queries_select_are_exported(exported):
    names = set(re.findall(r"^(?:# TYPE )?(kvferry_\w+)", exported, re.MULTILINE))
    selectors = re.findall(r"(kvferry_\w+)(\{.*?\})?", "\n".join(queries()))
    assert selectors
    for name, labels in selectors:
        assert name in names
        for label in re.findall(r'\w+="[^"]*"', labels):
            assert re.search(rf"^{name}\{{.*{re.escape(label)}", exported, re.MULTILINE), name
