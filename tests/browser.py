"""Uses the server's page as a person does, in the Firefox of `./dev browser-test`."""

import base64
import io
import os
import tempfile
import wave
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from deployment import background
from harness import ROOT, wait_until
from matplotlib.image import imread
from selenium import webdriver
from selenium.webdriver.common.by import By

PREFERENCES = {
    "media.navigator.streams.fake": True,  # A microphone that hears a tone of 1 kHz.
    "media.navigator.permission.disabled": True,
    "network.dns.disabled": True,  # The browser reaches only loopback, by its address.
    "network.proxy.type": 0,
    "network.websocket.delay-failed-reconnects": False,
    "browser.download.folderList": 2,
    "browser.download.alwaysOpenPanel": False,
}


@contextmanager
def sound_server(prefix):
    """Yields the environment of a client. What it plays goes nowhere, in real time."""
    with tempfile.TemporaryDirectory() as home:  # pytest's own can be too long for a socket.
        env = {"HOME": home, "XDG_RUNTIME_DIR": home, "PULSE_SERVER": f"unix:{home}/socket"}
        # No desktop's bus is there, so the programs have to look for none.
        env |= {f"DBUS_{bus}_BUS_ADDRESS": "disabled:" for bus in ("SESSION", "SYSTEM")}
        modules = ["null-sink", f"native-protocol-unix socket={home}/socket auth-anonymous=1"]
        flags = ["-n", "--exit-idle-time=-1", "--disable-shm", "--realtime=no", "--log-level=error"]
        flags += [f"--load=module-{module}" for module in modules]
        with background(prefix / "bin/pulseaudio", *flags, env=env) as process:
            wait_until(lambda: Path(home, "socket").exists() or process.poll() is not None)
            assert process.poll() is None
            yield env


@contextmanager
def firefox(downloads):
    prefix = Path(os.environ["RONDO_BROWSER"])
    options = webdriver.FirefoxOptions()
    options.binary_location = str(prefix / "bin/FirefoxApp/firefox")
    options.add_argument("-headless")
    options.enable_bidi = True
    for name, value in (PREFERENCES | {"browser.download.dir": str(downloads)}).items():
        options.set_preference(name, value)
    with sound_server(prefix) as env:
        env |= {"PATH": os.defpath, "LD_LIBRARY_PATH": str(prefix / "lib")}
        service = webdriver.FirefoxService(
            str(prefix / "bin/geckodriver"), env=env, service_args=["--allow-system-access"]
        )
        with webdriver.Firefox(options, service) as driver:
            yield driver


class Page:
    def __init__(self, driver, downloads):
        self.driver, self._downloads = driver, downloads

    def open(self, address):
        self.driver.get("about:blank")
        self.driver.get(f"http://{address}/")
        self.driver.execute_script("""
            window.faults = [];
            for (const type of ["error", "unhandledrejection", "securitypolicyviolation"])
              addEventListener(type, (e) => faults.push(`${type}: ${e.message ?? e.reason}`));
        """)
        wait_until(lambda: self.find("#main").is_displayed() or self.find("#login").is_displayed())

    def faults(self):
        """Uncaught errors, and what the Content-Security-Policy has blocked."""
        return self.driver.execute_script("return window.faults ?? []")

    def find(self, selector, within=None):
        return (within or self.driver).find_element(By.CSS_SELECTOR, selector)

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def text(self, selector, within=None):
        return self.find(selector, within).get_property("textContent")

    def _named(self, selector, name):
        return wait_until(lambda: [e for e in self.all(selector) if self.text(".name", e) == name])[
            0
        ]

    def model(self, name):
        return self._named(".model", name)

    def track(self, name):
        return self._named(".track", name)

    def wait_for(self, status):
        wait_until(lambda: status in self.text("#status") or self.text("#error"))
        assert not self.text("#error")
        self.wait_for_paint()

    def wait_for_paint(self):
        self.driver.execute_async_script("requestAnimationFrame(() => setTimeout(arguments[0]))")

    def stream(self, model, file):
        self.model(model).click()
        self.find("#file").send_keys(str(file))
        self.wait_for(" of sound in ")

    def drop(self, name, content):
        self.driver.execute_script(
            """const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([Uint8Array.fromBase64(arguments[1])], arguments[0]));
            document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));""",
            name,
            base64.b64encode(content).decode(),
        )

    def cursor(self):
        return float(self.find(".axis input").get_property("value"))

    def pixels(self, track):
        """How opaque each is, from 0 to 1, as [columns, rows] with the lowest row first."""
        canvas = self.find("canvas", self.track(track))
        url = self.driver.execute_script("return arguments[0].toDataURL()", canvas)
        return imread(io.BytesIO(base64.b64decode(url.split(",")[1])))[::-1, :, 3].T

    def scale(self, track):
        return [float(self.text(end, self.track(track))) for end in (".low", ".high")]

    def save(self, track):
        """A WAV file's samples and rate, or a CSV file's values and times."""
        self.find(".save", self.track(track)).click()

        def complete():
            files = list(self._downloads.iterdir())
            done = len(files) == 1 and files[0].suffix != ".part" and files[0].stat().st_size
            return done and files[0]

        file = wait_until(complete)
        try:
            if file.suffix == ".csv":
                table = np.loadtxt(file, delimiter=",", skiprows=1, ndmin=2)
                return table[:, 1:], table[:, 0]
            with wave.open(str(file)) as sound:
                return np.frombuffer(sound.readframes(-1), "<i2") / 32768, sound.getframerate()
        finally:
            file.unlink()

    def look(self, width=1200, height=800, dark=False):
        """Sets the size of the page, and the theme."""
        context = self.driver.current_window_handle
        self.driver.browsing_context.set_viewport(context, {"width": width, "height": height})
        with self.driver.context(self.driver.CONTEXT_CHROME):
            theme = "layout.css.prefers-color-scheme.content-override"
            self.driver.execute_script("Services.prefs.setIntPref(...arguments)", theme, 1 - dark)
        query = "return [innerWidth, matchMedia('(prefers-color-scheme: dark)').matches]"
        wait_until(lambda: self.driver.execute_script(query) == [width, dark])
        self.wait_for_paint()
        self.wait_for_paint()  # The first has only told the plots their size.

    def screenshot(self, name):
        (ROOT / "out/screenshots").mkdir(parents=True, exist_ok=True)
        self.driver.save_full_page_screenshot(str(ROOT / f"out/screenshots/{name}.png"))
