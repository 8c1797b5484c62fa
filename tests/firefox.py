"""An installed Firefox, over WebDriver BiDi, with the few calls of Playwright's page that the tests use.

Playwright itself drives only its own build of Firefox.
"""

import json
import re
import subprocess
from contextlib import contextmanager

_KEYS = {"Tab": 0x04, "Enter": 0x07, "PageUp": 0x0E, "PageDown": 0x0F, "End": 0x10, "Home": 0x11}
_KEYS |= {"ArrowLeft": 0x12, "ArrowUp": 0x13, "ArrowRight": 0x14, "ArrowDown": 0x15}


@contextmanager
def firefox_page(program, profile):
    from websockets.sync.client import connect

    command = [program, "--headless", "--no-remote", "--offline", "--profile", profile, "--remote-debugging-port=0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(match[0] for line in process.stderr if (match := re.search(r"ws://\S+", line)))
            with connect(f"{address}/session", proxy=None, max_size=None) as socket:
                yield Page(socket)
        finally:
            process.terminate()


class Page:
    def __init__(self, socket):
        self._socket, self.problems = socket, []
        self.keyboard = self.mouse = self
        self.send("session.new", capabilities={})
        self.send("session.subscribe", events=["log.entryAdded"])
        self.context = self.send("browsingContext.create", type="tab")["context"]

    def send(self, method, **params):
        self._socket.send(json.dumps({"id": 1, "method": method, "params": params}))
        while (reply := json.loads(self._socket.recv(60)))["type"] == "event":
            self.problems.append(reply["params"]["text"])
        assert reply["type"] == "success", reply
        return reply["result"]

    def goto(self, url):
        self.send("browsingContext.navigate", context=self.context, url=url, wait="complete")

    def set_viewport_size(self, size):
        self.send("browsingContext.setViewport", context=self.context, viewport=size)

    def evaluate(self, expression):
        script = f"Promise.resolve({expression}).then((result) => JSON.stringify(result ?? null))"
        reply = self.send("script.evaluate", expression=script, target={"context": self.context}, awaitPromise=True)
        assert reply["type"] == "success", reply
        return json.loads(reply["result"]["value"])

    def press(self, key):
        self._act("key", *({"type": kind, "value": chr(0xE000 + _KEYS[key])} for kind in ("keyDown", "keyUp")))

    def click(self, x, y):
        buttons = ({"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp"))
        self._act("pointer", {"type": "pointerMove", "x": round(x), "y": round(y)}, *buttons)

    def _act(self, device, *actions):
        self.send(
            "input.performActions", context=self.context, actions=[{"type": device, "id": device, "actions": actions}]
        )
