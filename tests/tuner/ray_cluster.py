"""Starts a two-node Ray cluster on loopback, searches on it, and kills a node. It prints the search's JSON.

python -m tests.tuner.ray_cluster FOLDER isolated|shared SEARCH_OPTIONS...
"""

import contextlib
import fcntl
import json
import os
import secrets
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Ray would swap 127.0.0.1 for the host's outward address.
_LOOPBACK = "127.0.0.2"
_SET_FLAGS, _UP = 0x8914, 0x1
_QUICK_TO_NOTICE = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 8,
}


def wait_until(condition):
    end = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < end, "the condition never held"
        time.sleep(0.1)


def main(folder, temp, options):
    # Without this file the head asks the cloud's metadata service where it runs, even with usage statistics off.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ |= {"HOME": str(folder), "RAY_USAGE_STATS_ENABLED": "0"}
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    with socket.create_server((_LOOPBACK, 0)) as free:
        address = f"{_LOOPBACK}:{free.getsockname()[1]}"
    nodes = []

    def start(name, *more):
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", f"--node-ip-address={_LOOPBACK}"]
        command += ["--num-cpus=1", "--num-gpus=0", "--object-store-memory=80000000", "--disable-usage-stats", *more]
        log = folder / f"{name}.log"
        with log.open("w") as out:
            environment = os.environ | {"NODE": name, "PYTHONUNBUFFERED": "1"}
            nodes.append(subprocess.Popen(command, env=environment, stdout=out, stderr=out, start_new_session=True))
        wait_until(lambda: "Ray runtime started" in log.read_text() or nodes[-1].poll() is not None)
        assert nodes[-1].poll() is None, log.read_text()

    try:
        head = "--head", f"--port={address.split(':')[1]}", "--include-dashboard=false", "--no-monitor"
        start("head", *head, f"--temp-dir={temp}", f"--system-config={json.dumps(_QUICK_TO_NOTICE)}")
        start("doomed", f"--address={address}")
        search = subprocess.Popen([sys.executable, "-m", "tuner", "search", "--ray", address, *options])
        wait_until(lambda: (folder / "hanging").exists() or search.poll() is not None)
        os.killpg(nodes.pop().pid, signal.SIGKILL)
        try:
            return search.wait(200)
        finally:
            search.kill()
    finally:
        for node in nodes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(node.pid, signal.SIGKILL)


if __name__ == "__main__":
    if sys.argv[2] == "isolated":
        assert [name for _, name in socket.if_nameindex()] == ["lo"]
        fcntl.ioctl(socket.socket(), _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as short:
        sys.exit(main(Path(sys.argv[1]), short, sys.argv[3:]))
