"""Nothing about the user leaves the machine, or goes into a file that is made to be shared."""

import os
import subprocess
import sys

import gguf2ir

# In every process, it notes each attempt to reach the network, and lets none through.
WATCHER = """
import os, sys
def watch(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "urllib.Request"):
        with open(os.environ["ATTEMPTS"], "a") as file:
            print(event, file=file)
        raise OSError("no network")
sys.addaudithook(watch)
"""


def test_an_export_sends_no_telemetry_and_leaves_no_consent_file(tiny_gguf, tmp_path):
    (home := tmp_path / "home").mkdir()
    (tmp_path / "sitecustomize.py").write_text(WATCHER)
    # OpenVINO also keeps quiet where it sees signs of a CI server.
    opted_out = ("OPENVINO_TELEMETRY_OPTOUT", "HF_HUB_DISABLE_TELEMETRY", "CI", "TF_BUILD", "JENKINS_URL")
    environment = {name: value for name, value in os.environ.items() if name not in opted_out}
    environment |= dict.fromkeys(("HOME", "USERPROFILE", "LOCALAPPDATA"), str(home))
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))
    environment["ATTEMPTS"] = str(tmp_path / "attempts")

    def traces(*arguments):
        subprocess.run([sys.executable, *arguments], env=environment, check=True, capture_output=True)
        return [*tmp_path.glob("attempts"), *home.rglob("*telemetry*"), *home.rglob("*ga_cid*")]

    assert traces("-m", "gguf2ir", "export", tiny_gguf, tmp_path / "out") == []
    assert traces("-c", "import openvino")  # which shows that the test would notice


def test_the_report_names_no_local_folder(tiny_gguf, tiny_export, tmp_path):
    gguf2ir.verify(tiny_gguf, tiny_export, tokens=32, report=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert tiny_gguf.name in page
    assert tiny_gguf.parent.name not in page.replace(tiny_export.name, "")
    assert tiny_export.parent.name not in page
