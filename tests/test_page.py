"""The server's page, in a real browser. `./dev browser-test` names that in RONDO_BROWSER."""

import json
import os
import shutil
import wave

import numpy as np
import pytest
from harness import ROOT, Server, reserve_address, wait_until

import rondo

if "RONDO_BROWSER" not in os.environ:
    pytest.skip("./dev browser-test runs it", allow_module_level=True)

from browser import Page, firefox
from onnx.helper import make_node
from onnx_files import save_graph
from selenium.webdriver import ActionChains, Keys

RATE, FRAME = 16000, 320
MARKUP = "<img src=x onerror=alert(1)>"
STAGES = [
    {"stft": {"size": 256, "hop": 128, "window": "sqrt_hann"}, "name": "spectrum"},
    {"model": "dull"},
    {"istft": {}, "name": "clean"},
    {"model": "meter", "name": "level"},
    {"magnitude": {}, "takes": ["spectrum"]},
    {"mel": {"bands": 13}},
    {"log": {"floor": 1e-3}, "name": "bands"},
]


def save_meter(folder, name, keeps, gains, adds, input_name="x"):
    """For each frame, its state is `keeps` times itself, `gains` times the loudness, and `adds`."""
    nodes = [
        make_node("Abs", [input_name], ["sizes"]),
        make_node("ReduceMean", ["sizes"], ["loudness"]),
        make_node("Mul", ["loudness", "gains"], ["new"]),
        make_node("Mul", ["state", "keeps"], ["old"]),
        make_node("Sum", ["new", "old", "adds"], ["y"]),
    ]
    weights = {
        k: np.float32([v]) for k, v in {"keeps": keeps, "gains": gains, "adds": adds}.items()
    }
    config = {"state": [{"input": "state", "output": "y", "keepOutput": True}], "frame": FRAME}
    inputs = {input_name: [1, FRAME], "state": [1, len(keeps)]}
    save_graph(folder, name, nodes, inputs, {"y": [1, len(keeps)]}, weights, config)


def meter(samples):
    loudness = np.abs(samples[: len(samples) // FRAME * FRAME]).reshape(-1, FRAME).mean(1)
    return np.convolve(loudness, 0.5 ** np.arange(60))[: len(loudness), None]


@pytest.fixture(scope="module")
def models(small_models, tmp_path_factory):
    folder = shutil.copytree(small_models, tmp_path_factory.mktemp("page") / "models")
    save_meter(folder, "meter", [0.5], [1], [0])
    save_meter(folder, "counter", [0.5, 1], [1, 0], [0, 1])
    mask = {"mask": np.linspace(0.8, 0, 129, dtype="f")[:, None]}
    nodes = [make_node("Mul", ["x", "mask"], ["y"])]
    save_graph(folder, "dull", nodes, {"x": [1, 129, 2]}, {"y": [1, 129, 2]}, mask)
    made = {"sampleRate": RATE, "pipeline": STAGES, "outputs": ["clean", "level", "bands"]}
    (folder / "made.json").write_text(json.dumps(made))
    (folder / "broken.onnx").write_text("no model")
    return folder


def serve(models, *flags, http=None):
    return Server(models, "--devices=cpu", f"--http-listen={http or reserve_address()}", *flags)


@pytest.fixture(scope="module")
def server(models):
    with serve(models) as running:
        yield running


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    downloads = tmp_path_factory.mktemp("browser") / "downloads"
    downloads.mkdir()
    with firefox(downloads) as driver:
        yield Page(driver, downloads)


@pytest.fixture
def page(browser, server):
    browser.open(server.http_address)
    browser.look()
    yield browser
    assert browser.faults() == []


def write_wav(path, samples, rate):
    """Gives what the file holds, as mono."""
    pcm = np.round(samples * 32768).astype("<i2").reshape(len(samples), -1)
    with wave.open(str(path), "wb") as file:
        file.setparams((pcm.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes(pcm.tobytes())
    return (pcm.mean(1) / 32768).astype("f")


def sweep(rate, seconds=3.21):
    """A rising tone that swells and fades."""
    time = np.arange(int(rate * seconds)) / rate
    return 0.6 * np.sin(2.5 * time) ** 2 * np.sin(2 * np.pi * (200 + 700 * time) * time)


def infer(server, model, samples, rate):
    """Gives the outputs, and for each the time of its first row and its rows in a second."""
    with rondo.Client(server.address) as client:
        inputs = {"audio": samples.astype("f"), "sample_rate": np.array(rate)}
        clocks = {
            own.name: (0, rate) if own.audio else (own.start_seconds, 1 / own.row_seconds)
            for own in client.model(model).pipeline.outputs
        }
        return client.infer(model, inputs), clocks


def columns(values, start, rate, seconds, count):
    """The least and the most of the rows that each column of pixels touches, if it has any."""
    edges = np.floor((np.arange(count + 1) * seconds / count - start) * rate).astype(int)
    rows = [values[max(edges[x], 0) : max(edges[x + 1] + 1, 0)] for x in range(count)]
    return {x: (own.min(0), own.max(0)) for x, own in enumerate(rows) if len(own)}


def assert_plotted(page, track, values, start, rate, seconds):
    """In each column the line spans those values, to the nearest pixel."""
    solid, (low, high) = page.pixels(track) > 0.45, page.scale(track)
    want = columns(values.ravel(), start, rate, seconds, len(solid))
    assert list(np.flatnonzero(solid.any(1))) == list(want)
    assert len(want) > 0.95 * len(solid)
    thickness = 1 if values.ndim == 1 else 2  # Audio has the thinner line.
    for x, ends in want.items():
        heights = (np.array(ends) - low) / (high - low) * (solid.shape[1] - thickness)
        edges = np.flatnonzero(solid[x])[[0, -1]] + [0, 1 - thickness]
        assert edges == pytest.approx(heights, abs=0.65), x


@pytest.mark.parametrize("rate", [RATE, 44100])
def test_a_file_is_plotted_and_saved_as_the_pipeline_gives_it(page, server, tmp_path, rate):
    samples = write_wav(tmp_path / "sweep.wav", sweep(rate)[:, None] * [1.2, 0.8], rate)
    want, clocks = infer(server, "made", samples, rate)
    seconds = len(samples) / rate
    page.stream("made", tmp_path / "sweep.wav")
    assert_plotted(page, "input", samples, 0, rate, seconds)
    for name in ("clean", "level"):
        assert_plotted(page, name, want[name], *clocks[name], seconds)

    shades = page.pixels("bands")
    low, high = map(float, page.text(".readout", page.track("bands")).split()[-3::2])
    bands = ((np.arange(13) + 0.5) * shades.shape[1] / 13).astype(int)
    for x, (_, most) in columns(want["bands"], *clocks["bands"], seconds, len(shades)).items():
        assert shades[x, bands] == pytest.approx(((most - low) / (high - low)) ** 2, abs=0.01)

    clean, saved_rate = page.save("clean")
    assert saved_rate == rate
    assert clean == pytest.approx(want["clean"], abs=1 / 32768)
    level, times = page.save("level")
    assert level == pytest.approx(want["level"], abs=1e-5)
    start, per_second = clocks["level"]
    assert times == pytest.approx(start + np.arange(len(level)) / per_second, abs=1e-6)


def test_a_model_with_a_frame_is_plotted_as_numpy_computes_it(page, tmp_path):
    samples = write_wav(tmp_path / "sweep.wav", sweep(RATE, 12.01), RATE)
    page.stream("meter", tmp_path / "sweep.wav")
    assert_plotted(page, "y", meter(samples), 0, RATE / FRAME, len(samples) / RATE)
    assert page.save("y")[0] == pytest.approx(meter(samples), abs=1e-5)


def test_a_file_is_resampled_to_the_rate_that_is_chosen(page, tmp_path):
    write_wav(tmp_path / "sweep.wav", sweep(48000, 2), 48000)
    page.model("meter").click()
    page.find('#rate [value="8000"]').click()
    page.stream("meter", tmp_path / "sweep.wav")
    assert page.save("y")[0] == pytest.approx(meter(sweep(8000, 2)), abs=0.01)


def test_gtcrn_and_silero_are_plotted_as_the_client_gets_them(page, data, tmp_path):
    models = shutil.copytree(ROOT / "examples/voice/models", tmp_path / "models")
    shutil.copyfile(data / "corpus/gtcrn.onnx", models / "gtcrn.onnx")
    shutil.copyfile(data / "corpus/silero_v6.onnx", models / "silero.onnx")
    with wave.open(str(data / "jfk.wav")) as file:
        speech = np.frombuffer(file.readframes(-1), "<i2") / 32768
    noise = np.random.default_rng(0).normal(0, 0.03, len(speech))
    samples = write_wav(tmp_path / "noisy.wav", speech + noise, RATE)
    with serve(models) as server:
        want, clocks = infer(server, "voice", samples, RATE)
        page.open(server.http_address)
        assert page.text("#name") == "voice"
        page.stream("voice", tmp_path / "noisy.wav")
        for name in ("clean", "speech"):
            assert_plotted(page, name, want[name], *clocks[name], len(samples) / RATE)
        page.screenshot("voice")
        page.stream("silero", data / "jfk.wav")
        chances = np.load(data / "onnx/silero_vad.jfk.npz")["prob"].reshape(-1, 1)
        assert page.save("y")[0] == pytest.approx(chances, abs=1e-4)


def test_the_microphone_is_plotted_as_it_arrives(page, server):
    page.model("made").click()
    page.find("#record").click()
    page.wait_for("Listening")
    wait_until(lambda: page.pixels("level").any(1).sum() > 50)
    wait_until(lambda: "1 sequence" in page.text(".place", page.model("made")))
    wait_until(lambda: page.text(".latency", page.model("made")).endswith("/s"))
    page.screenshot("microphone")
    page.find("#stop").click()
    page.wait_for("The microphone: ")
    samples, rate = page.save("input")
    assert np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples) == pytest.approx(1000, abs=5)
    want, _ = infer(server, "made", samples, rate)
    # The saved input and output are each rounded to 16 bits.
    assert page.save("clean")[0] == pytest.approx(want["clean"], abs=2 / 32768)


@pytest.mark.parametrize("end", [Server.terminate, Server.kill])
def test_a_recording_outlives_its_server(page, models, end):
    def wait_for_frames(more):
        def count():
            parts = page.driver.execute_script(
                "return [...document.querySelectorAll('.readout span')].map((e) => e.textContent)"
            )
            return float(parts[1]) if parts else 0

        goal = count() + more
        wait_until(lambda: count() >= goal)

    with serve(models) as first:
        page.open(first.http_address)
        page.model("counter").click()
        page.find("#record").click()
        wait_for_frames(120)  # Past the page's first snapshot.
        end(first)
    page.wait_for("Resuming")
    wait_until(lambda: page.text("#connection") == "The server does not answer")
    with serve(models, http=first.http_address):
        wait_for_frames(20)
        page.find("#stop").click()
        page.wait_for("The microphone: ")
    samples, y = page.save("input")[0], page.save("y")[0]
    assert list(y[:, 1]) == list(range(1, len(samples) // FRAME + 1))
    assert y[:, :1] == pytest.approx(meter(samples), abs=1 / 32768)


def test_the_keyboard_chooses_a_model_moves_through_time_and_plays(page, tmp_path):
    def press(*keys):
        ActionChains(page.driver).send_keys(*keys).perform()
        page.wait_for_paint()
        return page.driver.switch_to.active_element

    while press(Keys.TAB).get_attribute("type") != "radio":
        assert page.text("#name") == "made"
    press(Keys.DOWN)
    assert page.text("#name") == "meter"
    assert press(Keys.TAB).text == "Choose a file"
    samples = write_wav(tmp_path / "sweep.wav", sweep(RATE, 60), RATE)
    page.find("#file").send_keys(str(tmp_path / "sweep.wav"))
    page.wait_for(" of sound in ")
    page.find(".axis input").send_keys(*[Keys.RIGHT] * 45)
    page.wait_for_paint()
    value, time = page.text(".readout", page.track("y")).split("at ")
    assert (float(value), time) == (pytest.approx(meter(samples)[22, 0], rel=0.005), "0.45 s")
    ActionChains(page.driver).key_down(Keys.SHIFT).send_keys(Keys.TAB * 3).key_up(Keys.SHIFT).perform()
    assert press().text == "Play"
    assert press(Keys.ENTER).text == "Pause"
    wait_until(lambda: page.cursor() > 0.6)
    assert press(Keys.SPACE).text == "Play"


@pytest.mark.parametrize(
    ("model", "engine", "reason"),
    [
        ("lstm", "native", 'give its config a "frame"'),
        ("words", "native", "it takes token ids"),
        ("dull", "graph", "This page cannot try it"),
    ],
)
def test_a_model_that_takes_no_sound_says_why(page, model, engine, reason):
    page.model(model).click()
    assert page.text(".engine", page.model(model)) == engine
    assert reason in page.find("#obstacle").text
    assert not page.find("#choose").is_displayed()


def test_a_refused_model_shows_its_reason(page, server):
    page.model("broken").click()
    assert page.text("#obstacle") == server.models()["broken"]["refusal"]
    page.screenshot("refused")


@pytest.mark.parametrize("content", [b"", b"RIFF\0\0\0\0WAVEfmt ", b"no sound" * 9])
def test_a_file_with_no_sound_is_refused_by_name(page, content):
    page.drop(f"{MARKUP}.wav", content)
    assert f"no sound in {MARKUP}.wav" in wait_until(lambda: page.find("#error").text)


def test_names_from_files_stay_text(page, tmp_path):
    name, long = f"{MARKUP} \"'&amp; #?%41 é", "w" * 200
    (models := tmp_path / "models").mkdir()
    save_meter(models, name, [0.5], [1], [0], input_name=MARKUP)
    save_meter(models, "__proto__", [0.5], [1], [0], input_name=long)
    stages = [{"model": name, "name": MARKUP}, {"model": name, "name": long, "takes": ["audio"]}]
    config = {"sampleRate": RATE, "pipeline": stages, "outputs": [MARKUP, long]}
    (models / f"{long}.json").write_text(json.dumps(config))
    (models / "refused.json").write_text(json.dumps(config | {"pipeline": [{"model": MARKUP}]}))
    samples = write_wav(tmp_path / "sweep.wav", sweep(RATE, 1), RATE)
    with serve(models) as server:
        page.open(server.http_address)
        page.look(width=360)
        assert MARKUP in page.text(".place", page.model("refused"))
        for model, track in ((name, "y"), ("__proto__", "y"), (long, MARKUP)):
            page.model(model).click()
            page.drop(f"{MARKUP}.wav", (tmp_path / "sweep.wav").read_bytes())
            page.wait_for(f"{MARKUP}.wav: ")
            assert page.text("#name") == model
            assert page.save(track)[0] == pytest.approx(meter(samples), abs=1e-5)
            assert not page.all("img")
            assert page.find("html").get_property("scrollWidth") <= 360
        page.screenshot("names")


def test_a_token_is_asked_for_until_it_has_the_right(page, models, tmp_path):
    def enter(token):
        wait_until(page.find("#token").is_displayed)
        page.driver.switch_to.active_element.send_keys(token, Keys.ENTER)

    (tmp_path / "tokens").write_text(f"user infer {'u' * 16}\nadmin admin {'a' * 16}\n")
    write_wav(tmp_path / "sweep.wav", sweep(RATE, 1), RATE)
    with serve(models, f"--tokens={tmp_path / 'tokens'}") as server:
        page.open(server.http_address)
        assert not page.all(".model")
        enter("x" * 16)
        wait_until(lambda: "does not know that token" in page.find("#login-error").text)
        page.screenshot("token")
        enter("a" * 16)
        page.model("meter").click()
        page.find("#file").send_keys(str(tmp_path / "sweep.wav"))
        wait_until(lambda: "the right infer" in page.find("#login-error").text)
        enter("u" * 16)
        page.stream("made", tmp_path / "sweep.wav")
        assert "u" * 16 not in page.driver.current_url + page.driver.page_source + server.log


@pytest.mark.parametrize("dark", [False, True])
@pytest.mark.parametrize("width", [360, 1200])
def test_the_plots_follow_the_window_and_the_theme(page, tmp_path, width, dark):
    samples = write_wav(tmp_path / "sweep.wav", sweep(RATE), RATE)
    page.stream("made", tmp_path / "sweep.wav")
    page.look(width=width, dark=dark)
    assert page.find("html").get_property("scrollWidth") <= width
    assert len(page.pixels("input")) == page.find("canvas").get_property("clientWidth")
    assert_plotted(page, "input", samples, 0, RATE, len(samples) / RATE)
    page.screenshot(f"{'dark' if dark else 'light'}-{width}")
