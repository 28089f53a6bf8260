"""A real browser for the tests: headless Chromium, driven through its DevTools protocol over a pipe."""

import base64
import json
import os
import select
import shutil
import signal
import subprocess
import time

import pytest

needs_chromium = pytest.mark.skipif(shutil.which("chromium") is None, reason="chromium is not on PATH")

TIMEOUT = 120
_KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, " ": 32, "ArrowLeft": 37, "ArrowRight": 39}
_UNUSED_FEATURES = ("gpu", "quic", "background-networking", "component-update", "sync")


class Browser:
    """One tab, for use in a `with` block. Clicks and key presses reach the page as a user's would.

    Attributes:
        errors: The page's uncaught exceptions, and whatever its content security policy blocked.
        requests: The address of every request that the page has made.
    """

    def __init__(self, folder):
        flags = [
            "--headless",
            "--no-first-run",
            "--remote-debugging-pipe",
            f"--user-data-dir={folder}/profile",
        ]
        flags += [f"--disable-{name}" for name in _UNUSED_FEATURES]
        flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")  # it reaches no other host
        if os.geteuid() == 0:
            flags.append("--no-sandbox")
        # Chromium reads commands from file descriptor 3, and answers on 4.
        self._process = subprocess.Popen(
            ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self._unread, self._last_id, self._session = b"", 0, {}
        self.errors, self.requests = [], []

    def __enter__(self):
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", flatten=True, **target)
        for domain in ("Runtime", "Log", "Network"):
            self.send(f"{domain}.enable")
        self.resize(1200, 800)
        return self

    def __exit__(self, *_):
        with self._process:
            os.killpg(self._process.pid, signal.SIGKILL)

    def open(self, address):
        """Load a page afresh, even if only the address's fragment differs from the current one."""
        for url in ("about:blank", address):
            self.evaluate("window.isOldPage = true")
            self.send("Page.navigate", url=url)
            self.wait_until("!window.isOldPage && document.readyState === 'complete'")

    def evaluate(self, expression):
        """Return the value of a JavaScript expression."""
        answer = self.send("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, (expression, answer["result"])
        return answer["result"].get("value")

    def wait_until(self, expression):
        deadline = time.monotonic() + TIMEOUT
        while not self.evaluate(f"Boolean({expression})"):
            assert time.monotonic() < deadline, (expression, self.errors, self.texts("body"))
            time.sleep(0.05)

    def texts(self, selector):
        """Return the text of each visible element that matches a CSS selector."""
        return self.evaluate(f"{_visible(selector)}.map((node) => node.textContent)")

    def wait_for(self, selector, count=1):
        """Wait until at least `count` visible elements match, and return their texts."""
        self.wait_until(f"{_visible(selector)}.length >= {count}")
        return self.texts(selector)

    def click(self, selector, index=0):
        """Wait for a visible element, scroll to it, and click its centre."""
        self.wait_for(selector, index + 1)
        x, y = self.evaluate(
            f"""(node => {{
              node.scrollIntoView({{block: "center", behavior: "instant"}});
              const box = node.getClientRects()[0];
              return [box.x + box.width / 2, box.y + box.height / 2];
            }})({_visible(selector)}[{index}])"""
        )
        for kind in ("mousePressed", "mouseReleased"):
            self.send("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def type(self, selector, text):
        self.click(selector)
        self.send("Input.insertText", text=text)

    def press(self, *keys):
        for key in keys:
            event = {"key": key, "windowsVirtualKeyCode": _KEY_CODES[key]}
            text = {"Enter": "\r", " ": " "}.get(key, "")
            self.send("Input.dispatchKeyEvent", type="keyDown", text=text, **event)
            self.send("Input.dispatchKeyEvent", type="keyUp", **event)

    def resize(self, width, height):
        """Set the size of the screen. A narrow one is laid out as on a phone."""
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600}
        self.send("Emulation.setDeviceMetricsOverride", **size)

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.send("Page.captureScreenshot")["data"]))

    def send(self, method, **params):
        """Send a command of the DevTools protocol, and return its result."""
        self._last_id += 1
        command = {"id": self._last_id, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        while (message := self._receive()).get("id") != self._last_id:
            self._record(message.get("method"), message.get("params"))
        assert "error" not in message, (command, message["error"])
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], TIMEOUT)[0], "Chromium does not answer."
            block = self._process.stdout.read(1 << 16)
            assert block, "Chromium has quit."
            self._unread += block
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def _record(self, event, details):
        if event == "Runtime.exceptionThrown":
            self.errors.append(details["exceptionDetails"])
        elif event == "Log.entryAdded" and details["entry"]["source"] == "security":
            self.errors.append(details["entry"])
        elif event == "Network.requestWillBeSent":
            self.requests.append(details["request"]["url"])


def _visible(selector):
    return f"[...document.querySelectorAll({json.dumps(selector)})].filter((node) => node.checkVisibility())"
