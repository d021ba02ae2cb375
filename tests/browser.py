"""Headless Chromium, driven through ChromeDriver's own HTTP protocol."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1200,900"
)


class Browser:
    def __init__(self, port, chromium, profile):
        self._url = f"http://127.0.0.1:{port}/session"
        flags = [*_FLAGS.split(), f"--user-data-dir={profile}"]
        flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)  # root cannot start without it
        options = {"goog:chromeOptions": {"binary": chromium, "args": flags}, "goog:loggingPrefs": {"browser": "ALL"}}
        self._url += "/" + self.call("", {"capabilities": {"alwaysMatch": options}})["sessionId"]

    def call(self, path, body=None, method=None):
        request = urllib.request.Request(self._url + path, None if body is None else json.dumps(body).encode())
        request.method = method or request.get_method()
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
            return json.load(response)["value"]

    def open(self, page):
        self.call("/url", {"url": page.resolve().as_uri()})

    def run(self, script, *arguments):
        return self.call("/execute/sync", {"script": script, "args": arguments})

    def texts(self, selector):
        script = "return JSON.stringify([...document.querySelectorAll(arguments[0])].map(one => one.textContent))"
        return json.loads(self.run(script, selector))

    def type(self, selector, text):
        self.call(f"{self._element(selector)}/clear", {})
        self.call(f"{self._element(selector)}/value", {"text": text})

    def click(self, selector):
        self.call(f"{self._element(selector)}/click", {})

    def press(self, key):
        keys = [{"type": kind, "value": key} for kind in ("keyDown", "keyUp")]
        self.call("/actions", {"actions": [{"type": "key", "id": "keyboard", "actions": keys}]})

    def resize(self, width, height=900):
        """Emulate a screen, since a window cannot be as narrow as a phone."""
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("/goog/cdp/execute", {"cmd": "Emulation.setDeviceMetricsOverride", "params": size})

    def screenshot(self):
        return base64.b64decode(self.call("/screenshot"))

    def complaints(self):
        """Return the console's messages since the last call: script errors, and whatever the page tried to fetch."""
        return [entry["message"] for entry in self.call("/se/log", {"type": "browser"})]

    def _element(self, selector):
        (identifier,) = self.call("/element", {"using": "css selector", "value": selector}).values()
        return f"/element/{identifier}"


@contextmanager
def chromium(profile):
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("needs chromium and chromedriver on PATH (Debian's chromium and chromium-driver)")
    with subprocess.Popen([driver, "--port=0"], stdout=subprocess.PIPE, text=True) as process:
        try:
            started = (re.search(r"successfully on port (\d+)", line) for line in process.stdout)
            browser = Browser(next(filter(None, started))[1], binary, profile)
            try:
                yield browser
            finally:
                browser.call("", method="DELETE")
        finally:
            process.terminate()


if __name__ == "__main__":  # python -m tests.browser PAGE.html OUT.png WIDTH HEIGHT
    page, output, *size = sys.argv[1:]
    with tempfile.TemporaryDirectory() as profile, chromium(profile) as browser:
        browser.resize(*map(int, size))
        browser.open(Path(page))
        Path(output).write_bytes(browser.screenshot())
