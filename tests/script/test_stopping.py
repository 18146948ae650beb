"""Scripts that do not want to stop. Each runs in a process of its own, which the command ends."""

import json
import subprocess
import sys

import pytest

STEP = "model(x).sum().backward(); optimizer.step()"
SCRIPTS = {
    "bare except": f"""
        while True:
            try:
                {STEP}
            except:
                continue
    """,
    "a thread that never ends": f"""
        import threading
        threading.Thread(target=threading.Event().wait).start()
        while True:
            {STEP}
    """,
    "a slow clean-up, and then a wait for a thread": f"""
        import threading, time
        (thread := threading.Thread(target=threading.Event().wait)).start()
        try:
            while True:
                {STEP}
        finally:
            time.sleep(4)
            print("saved", flush=True)
            thread.join()
    """,
}
LAUNCH = """
import sys
from torchdiet import cli
from torchdiet.script import watchdog
watchdog._SECONDS_OF_GRACE = 2
sys.exit(cli.main())
"""


@pytest.mark.parametrize("name", SCRIPTS)
def test_there_is_a_report_and_an_exit(script, name):
    options = ["leaks", "--json", "--time-limit", "0", "--device", "cpu", script(SCRIPTS[name])]
    command = [sys.executable, "-c", LAUNCH, *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, json.loads(done.stdout)["stopped"]) == (0, True)
    assert "so the process is ended" in done.stderr
    assert ("saved" in done.stderr) == ("clean-up" in name)
