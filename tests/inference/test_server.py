"""The server's answers and guards, on loopback, with models written in NumPy."""

import base64
import contextlib
import http.client
import io
import json
import re
import select
import socket
import struct
import sys
import threading
import time
import urllib.error
import urllib.request
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rasterio
import requests
from PIL import Image, ImageFile

import official_ext
from official_ext.inference.server import app, listener
from official_ext.inference.server.uploads import UploadPredictor
from tests.serving.helpers import (
    PLACE,
    blocks,
    brightest_channel,
    encoded,
    mean_color,
    model_of,
    warnings_logged,
    write_raster,
)

TOKEN = "sixteen-or-more-letters"
PICTURE = Image.fromarray(blocks(20, 30))
PNG = encoded(PICTURE, "PNG")
RASTER = {"raster": {"scale": 1, "offset": 0}, "network_input_size": None, "margin": 0}


class Client(requests.Session):
    def __init__(self, address):
        super().__init__()
        self.address, self.trust_env = address, False  # No proxy.
        self.url = f"http://{address[0]}:{address[1]}"

    def request(self, method, path, **options):
        return super().request(method, self.url + path, timeout=60, **options)

    def predict(self, data=PNG, **options):
        return self.post("/predict", data=data, **options)

    def raw(self, content=b""):
        connection = socket.create_connection(self.address, timeout=60)
        connection.sendall(content)
        return connection


@contextlib.contextmanager
def serving(model=None, token=None, max_pixels=1_000_000, **limits):
    limits = app.Limits(**{"max_bytes": 100_000, "max_queue": 8, "timeout": 60, **limits})
    uploads = UploadPredictor(model or model_of(mean_color), max_pixels, batch_size=8)
    with (
        listener.listen("127.0.0.1", 0, bool(token)) as place,
        app.application(uploads, limits, token, "127.0.0.1") as application,
        listener.running(application, place, limits.timeout),
        Client(place.getsockname()) as client,
    ):
        client.uploads = uploads
        yield client


@pytest.fixture(scope="module")
def client():
    with serving() as client:
        yield client


def head(length, more=b""):
    return b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n%b\r\n" % (length, more)


def status_of(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        assert json.loads(response.read())
        return response.status


def refused(response, status, text):
    assert response.status_code == status and text in response.json()["detail"], response.text
    assert "/tmp" not in response.text


def wait_until(is_so):
    end = time.monotonic() + 60
    while not is_so():
        assert time.monotonic() < end
        time.sleep(0.005)


def test_the_body_and_the_form_give_one_answer_with_numbers_for_scores():
    with serving(model_of(mean_color, classes=("7", "=1+1", "é"))) as client:
        answers = [
            client.predict(),
            client.predict(headers={"Content-Type": "application/x-www-form-urlencoded"}),  # As curl labels it.
            client.predict(iter([PNG[:9], PNG[9:]])),
            client.predict(None, files={"file": ("../../a.jpg", PNG)}),
            client.predict(None, files={"file": (None, PNG)}),
        ]
    assert len({answer.text for answer in answers}) == 1
    (row,) = answers[0].json()["predictions"]
    shares = np.asarray(PICTURE).sum(axis=(0, 1)) / np.asarray(PICTURE).sum()
    found = {row[f"class{ending}"]: row[f"score{ending}"] for ending in ("", "_2", "_3")}
    assert found == pytest.approx(dict(zip(("7", "=1+1", "é"), shares, strict=True)), abs=1e-5)


@pytest.mark.parametrize(("form", "orientation"), [("PNG", 6), ("TIFF", None), ("JPEG2000", None)])
def test_a_mask_comes_upright_and_whole_in_the_users_codes(form, orientation):
    with serving(model_of(brightest_channel, class_ids=[10, 20, 300])) as client:
        answer = client.predict(encoded(PICTURE, form, orientation)).json()
    labels = np.rot90(np.asarray(PICTURE).argmax(axis=2), -1 if orientation else 0)
    mask = np.asarray(Image.open(io.BytesIO(base64.b64decode(answer["files"]["prediction.png"]))))
    np.testing.assert_array_equal(mask, np.array([10, 20, 300])[labels])
    assert answer["predictions"] == [
        {"category": name, "pixel_value": code, "area": np.count_nonzero(mask == code)}
        for name, code in (("red", 10), ("green", 20), ("blue", 300))
    ]


@pytest.mark.parametrize("metadata", [RASTER, {"network_input_size": None}], ids=["rasters", "photographs"])
def test_a_geotiff_gets_a_geotiff_in_its_place_with_its_gaps(metadata, tmp_path):
    bands = np.maximum(blocks(300, 40), 1)
    bands[:5] = 0
    with serving(model_of(brightest_channel, **metadata)) as client:
        answer = client.predict(write_raster(tmp_path / "a.tif", bands, nodata=0).read_bytes()).json()
    with rasterio.MemoryFile(base64.b64decode(answer["files"]["prediction.tif"])) as file, file.open() as raster:
        assert raster.transform == PLACE["transform"] and raster.crs == PLACE["crs"]
        np.testing.assert_array_equal(raster.read(1), np.where(bands.any(axis=2), bands.argmax(axis=2), 255))
    assert [row["area"] for row in answer["predictions"]] == np.bincount(bands[5:].argmax(axis=2).ravel()).tolist()


def test_a_raster_classifier_names_the_wrong_bands_and_counts_many_against_the_limit(tmp_path):
    def upload(count):
        return write_raster(tmp_path / "a.tif", np.ones((20, 20, count), np.uint8)).read_bytes()

    with serving(model_of(mean_color, **RASTER), max_pixels=500) as client:
        assert client.predict(upload(3)).json()["predictions"][0]["score"] == pytest.approx(1 / 3, abs=1e-5)
        refused(client.predict(upload(5)), 422, "has 5 bands")
        refused(client.predict(upload(8)), 413, "limit of 250 pixels in 8 bands")
        refused(client.predict(upload(3)[:300]), 422, "not a readable GeoTIFF")


def test_large_outputs_come_as_the_file_that_their_row_names():
    def flat(images):
        return {"vector": images.reshape(len(images), -1), "odd": np.full(len(images), np.nan)}

    kinds = [{"kind": "values", "settings": {"keys": ["vector", "odd"]}}]
    with serving(model_of(flat, output_kinds=kinds)) as client:
        answer = client.predict(encoded(Image.fromarray(blocks(60, 70)), "PNG")).json()
    assert answer["predictions"] == [{"vector": "prediction.npz", "odd": None}]
    stored = np.load(io.BytesIO(base64.b64decode(answer["files"]["prediction.npz"])))
    np.testing.assert_array_equal(stored["vector"], blocks(60, 70).ravel())


ANIMATED = {"save_all": True, "append_images": [PICTURE.rotate(180)]}
BAD_IMAGES = {
    "it is empty": b"",
    "a broken image": PNG[:200],
    "not an image": bytes(range(256)),
    "several frames": encoded(PICTURE, "GIF", **ANIMATED),
    "frames or pages": encoded(PICTURE, "TIFF", **ANIMATED),
}


@pytest.mark.parametrize("cause", BAD_IMAGES)
def test_a_bad_image_gets_its_cause(cause, client):
    refused(client.predict(BAD_IMAGES[cause]), 422, cause)
    assert client.predict().ok


@pytest.mark.parametrize("form", ["JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "PPM", "JPEG2000"])
def test_damage_never_gives_a_server_error(form, client):
    random, whole = np.random.default_rng(0), np.frombuffer(encoded(PICTURE, form), np.uint8)
    for _ in range(12):
        data = whole.copy()
        data[random.integers(0, 160, 3)] = random.integers(0, 256, 3)
        assert client.predict(data.tobytes()).status_code in (200, 413, 422)


def test_a_geotiff_whose_second_directory_is_damaged_is_no_server_error(tmp_path):
    data = bytearray(write_raster(tmp_path / "a.tif", blocks(20, 30), nodata=0).read_bytes())
    (start,) = struct.unpack_from("<I", data, 4)
    struct.pack_into("<I", data, start + 2 + 12 * data[start], 1)
    with serving(model_of(brightest_channel, network_input_size=None)) as client:
        assert client.predict(bytes(data)).status_code in (200, 422)


def test_a_bad_form_or_a_query_is_refused(client):
    refused(client.predict(None, files={"image": PNG}), 400, "another field")
    refused(client.predict(None, files=[("file", PNG)] * 2), 400, "a second field")
    refused(client.predict({"min_score": "0.5"}, files={"file": PNG}), 400, "another field")
    refused(client.predict(headers={"Content-Type": "multipart/form-data"}), 400, "malformed")
    refused(client.predict(headers={"Content-Type": "multipart/form-data; boundary=x"}), 400, "form")
    refused(client.predict(params={"min_score": 0.5}), 400, "no query")


@pytest.mark.parametrize("metadata", [RASTER, {"network_input_size": None}], ids=["rasters", "photographs"])
def test_no_upload_leads_to_another_file_or_server(metadata, tmp_path):
    secret = write_raster(tmp_path / "secret.tif", blocks(20, 30))
    with socket.create_server(("127.0.0.1", 0)) as other, serving(model_of(brightest_channel, **metadata)) as client:
        url = f"http://127.0.0.1:{other.getsockname()[1]}/a.tif"
        for target in (str(secret), url, f"/vsicurl/{url}"):
            refused(client.predict(target), 422, "a URL, a path or base64 is not read")
            refused(client.predict(None, json={"url": target}), 422, "not read")
            refused(client.predict(None, files={"file": (None, target)}), 422, "not read")
            source = f"<SimpleSource><SourceFilename>{target}</SourceFilename></SimpleSource>"
            bands = "".join(f'<VRTRasterBand dataType="Byte" band="{n}">{source}</VRTRasterBand>' for n in (1, 2, 3))
            vrt = f'<VRTDataset rasterXSize="30" rasterYSize="20">{bands}</VRTDataset>'.encode()
            assert [client.predict(start + vrt).status_code for start in (b"", b"II*\0")] == [422, 422]
            item = f'<GDALMetadata><Item name="overview_file" domain="overviews">{target}</Item></GDALMetadata>'
            refused(client.predict(encoded(PICTURE, "TIFF", tiffinfo={42112: item})), 422, "refers to another file")
        assert not select.select([other], [], [], 0)[0]


def claiming(width, height):
    """A PNG whose header claims that size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_too_many_pixels_are_refused_before_decoding(client, monkeypatch, tmp_path):
    large = Image.new("L", (1001, 1000))
    uploads = [encoded(large, form) for form in ("JPEG", "GIF", "JPEG2000")] + [claiming(1001, 1000)]
    uploads += [encoded(large, "TIFF", compression="tiff_lzw"), claiming(10_000, 10_000), claiming(60_000, 60_000)]
    tiles = {"tiled": True, "blockxsize": 2048, "blockysize": 2048, "compress": "deflate"}
    in_one_tile = write_raster(tmp_path / "a.tif", blocks(8, 8), **tiles).read_bytes()
    refused(client.predict(encoded(Image.new("L", (70_000, 1)), "PNG")), 413, "pixels a side")
    assert client.predict(encoded(Image.new("L", (1000, 1000)), "PNG")).ok
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    for data in uploads:
        refused(client.predict(data), 413, "limit of 1,000,000 pixels")
    refused(client.predict(in_one_tile), 413, "tiles of 2048 x 2048")


def test_an_image_too_large_to_batch_is_predicted():
    with serving(max_pixels=3_000_000) as client:
        answer = client.predict(encoded(Image.new("RGB", (1600, 1400), "blue"), "PNG"))
        assert answer.json()["predictions"][0]["class"] == "blue"
        refused(client.predict(claiming(2000, 2000)), 413, "limit of 3,000,000 pixels")


def test_too_many_bytes_are_refused_however_they_come(client):
    assert client.predict(PNG.ljust(100_000, b"\0")).ok
    refused(client.predict(PNG.ljust(100_001, b"\0")), 413, "100,000 bytes")
    refused(client.predict(iter([bytes(60_000)] * 200)), 413, "100,000 bytes")
    refused(client.predict(None, files={"file": bytes(200_000)}), 413, "100,000 bytes")
    for more in (b"", b"Expect: 100-continue\r\n"):
        with client.raw(head(1 << 40, more)) as connection:
            assert status_of(connection) == 413
    # urllib sends all before it reads, and asks for the connection to be closed.
    with pytest.raises(urllib.error.HTTPError, match="413"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{client.url}/predict", bytes(20 << 20))


def test_a_token_guards_all_that_tells_of_the_model():
    with serving(token=TOKEN) as client:
        for given in ("", TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", "Bearer é", "Bearer"):
            refused(client.predict(headers={"Authorization": given}), 401, "token")
        assert [client.get(path).status_code for path in ("/metadata", "/nothing", "/health")] == [401, 401, 200]
        description = client.get("/openapi.json").json()
        assert description["components"]["securitySchemes"].keys() == {"token"}
        assert description["paths"]["/predict"]["post"]["security"] == [{"token": []}]
        client.headers.update({"Authorization": f"Bearer {TOKEN}", "Host": "behind.a.proxy.test"})
        assert client.predict().ok and client.get("/metadata").ok


def test_with_no_token_no_other_sites_page_gets_in(client):
    for host in ("rebound.test", "localhost.rebound.test:80", "127.0.0.1.rebound.test"):
        refused(client.get("/metadata", headers={"Host": host}), 403, "Host")
    for origin in ("http://other.test", "null", "http://127.0.0.1:1"):
        refused(client.predict(headers={"Origin": origin}), 403, "another site")
    assert all(client.predict(headers={"Host": host}).ok for host in ("LOCALHOST:9", "[::1]:9", "[::1]", "127.0.0.1"))
    assert client.predict(headers={"Origin": client.url}).ok


def test_the_description_and_its_page_need_no_other_host(client):
    paths = client.get("/openapi.json").json()["paths"]
    assert paths.keys() == {"/predict", "/metadata", "/health"}
    assert {"200", "413", "503"} <= paths["/predict"]["post"]["responses"].keys()
    page = client.get("/docs")
    links = re.findall(r'(?:src|href)="(.*?)"', page.text)
    assert len(links) == 3 and all(link.startswith("/static/") and client.get(link).ok for link in links)
    assert "://" not in page.text and page.headers["Content-Security-Policy"].startswith("default-src 'self'")


def test_the_metadata_has_no_paths():
    with serving(model_of(mean_color, imports=["/home/ann/task.py"], data={"layout": "/home/ann"})) as client:
        found = client.get("/metadata")
    assert found.json()["classes"] == ["red", "green", "blue"] and "ann" not in found.text.replace("channels", "")
    assert found.json()["limits"] == {"max_bytes": 100_000, "max_pixels": 1_000_000, "max_queue": 8, "timeout": 60}


class Gated:
    """A model that waits until it is let go, and fails on a white image."""

    def __init__(self):
        self.gate, self.batches = threading.Event(), []
        self.gate.set()
        self.model = model_of(self.run)
        self.gate.clear()
        self.batches.clear()

    def run(self, images):
        self.batches.append(len(images))
        assert self.gate.wait(60) and not (images == 255).all(axis=(1, 2, 3)).any()
        return mean_color(images)


@pytest.mark.parametrize(("last", "batches"), [("blue", [1, 3, 1]), ("white", [1, 3, 1, 1, 1, 1])])
def test_a_full_queue_answers_503_and_what_waits_is_batched_without_mixing(last, batches):
    gated, sent = Gated(), [("red", 8), ("green", 8), ("blue", 9), ("red", 8), (last, 8)]
    with serving(gated.model, max_queue=5) as client, ThreadPoolExecutor(5) as pool, warnings_logged() as logged:
        answers = []
        for count, (color, side) in enumerate(sent):
            answers.append(
                pool.submit(Client(client.address).predict, encoded(Image.new("RGB", (side, 8), color), "PNG"))
            )
            wait_until(lambda count=count: gated.batches and len(client.uploads._waiting) == count)
        refused(busy := client.predict(), 503, "full")
        assert busy.headers["Retry-After"] and client.get("/health").ok
        gated.gate.set()
        for answer, (color, _) in zip(answers, sent, strict=True):
            if color == "white":
                refused(answer.result(), 500, "log")
            else:
                assert answer.result().json()["predictions"][0]["class"] == color
        assert gated.batches == batches and len(logged) == (last == "white")
        assert client.predict().ok


def test_stalled_clients_hold_neither_the_queue_nor_the_memory_nor_the_connections(monkeypatch):
    monkeypatch.setattr(listener, "MAX_CONNECTIONS", 8)
    with serving(max_queue=1) as client, contextlib.ExitStack() as stack:
        first = stack.enter_context(client.raw(head(100_000) + bytes(60_000)))
        assert client.predict().ok
        stack.enter_context(client.raw(head(100_000) + bytes(60_000)))
        assert status_of(first) == 503
        stalled = [stack.enter_context(client.raw(start)) for start in (b"", b"POST /pre", head(9)) * 6]
        assert Client(client.address).predict().ok
        with contextlib.suppress(ConnectionResetError):
            assert stalled[0].recv(1) == b""


def test_a_slow_client_is_cut_off():
    with serving(timeout=0.3) as client:
        with client.raw() as silent, client.raw(b"POST /pre") as in_headers, client.raw(head(9) + b"a") as in_body:
            assert status_of(in_body) == 408 and silent.recv(1) == in_headers.recv(1) == in_body.recv(1) == b""
        # This one never reads, and the server must still be able to stop.
        unread = client.raw(b"GET /static/swagger-ui-bundle.js HTTP/1.1\r\nHost: localhost\r\n\r\n" * 50)
        assert select.select([unread], [], [], 60)[0]
    unread.close()


def test_the_timeout_does_not_count_the_models_time():
    gated = Gated()
    with serving(gated.model, timeout=0.5) as client, client.raw(head(len(PNG)) + PNG) as patient:
        wait_until(lambda: gated.batches)
        with client.raw() as later:
            assert later.recv(1) == b""
        gated.gate.set()
        assert status_of(patient) == 200


@pytest.mark.parametrize(
    ("options", "variable", "message"),
    [
        ({"host": "0.0.0.0"}, "", "needs a token"),
        ({"host": "::"}, " ", "needs a token"),
        ({}, "short", "OFFICIAL_EXT_TOKEN: needs 16"),
        ({"token_file": "/dev/null"}, TOKEN, "--token_file: needs 16"),
        ({"token_file": TOKEN}, "", "--token_file: cannot be read"),
        ({"port": 70_000}, "", "--port"),
        ({"max_pixels": 10**9}, "", "--max_pixels"),
        ({"timeout": float("nan")}, "", "--timeout"),
    ],
)
def test_wrong_arguments_are_refused_before_a_socket_or_a_model(options, variable, message, monkeypatch):
    monkeypatch.setenv("OFFICIAL_EXT_TOKEN", variable)
    monkeypatch.setattr(socket, "create_server", None)
    with pytest.raises(official_ext.UserError, match=message) as error:
        official_ext.serve("no_such_run", **options)
    assert TOKEN not in str(error.value)


def test_a_taken_port_and_a_missing_extra_say_what_to_do(client, monkeypatch):
    with pytest.raises(official_ext.UserError, match=r"in use.*another --port"):
        official_ext.serve("no_such_run", port=client.address[1])
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(official_ext.UserError, match=r"pip install fastapi .*uvicorn"):
        official_ext.serve("no_such_run")
