"""Downloads, from a server on 127.0.0.1 that offers files in the publishers' formats."""

import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bilevel as bl
from bilevel import datasets
from bilevel.datasets import store
from bilevel.datasets.sources import SOURCES


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Point every source at a local server, and the cache at an empty folder."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests += 1
            if (body := served.files.get(self.path[1:])) is None:
                self.send_error(404)
                return
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.files, served.requests, served.cache = {}, 0, tmp_path / "cache"
        for name, source in list(SOURCES.items()):
            root = f"http://127.0.0.1:{served.server_port}"
            urls = dict(zip((f"{root}/{name}", f"{root}/second/{name}"), source.urls.values(), strict=True))
            monkeypatch.setitem(SOURCES, name, replace(source, urls=urls))
        monkeypatch.delenv("BILEVEL_DATA", raising=False)
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(store.platformdirs, "user_cache_dir", lambda name: str(served.cache))
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


def expect(monkeypatch, name, table):
    monkeypatch.setitem(SOURCES, name, replace(SOURCES[name], shape=table.shape, digest=store.digest(table)))


@pytest.fixture
def spam(monkeypatch):
    table = np.random.default_rng(0).integers(0, 2, (6, 58)).astype(float)
    expect(monkeypatch, "spambase", table)
    return table, "".join(",".join(f"{x:g}" for x in row) + "\r\n" for row in table).encode()


def test_a_download_is_made_once(server, spam):
    table, server.files["spambase"] = spam
    for _ in range(2):
        assert_array_equal(datasets.spambase()[0], table[:, :-1])
    assert server.requests == 1
    assert [path.name for path in server.cache.iterdir()] == ["spambase.data"]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda b: None,
        lambda b: b"",
        lambda b: b[:200],
        lambda b: b"<html>Sign in</html>",
        lambda b: b.replace(b"1", b"2", 1),
    ],
)
def test_a_bad_download_leaves_nothing_and_says_which_file_to_put_where(server, spam, spoil):
    table, body = spam
    server.files["spambase"] = spoil(body)
    with pytest.raises(bl.DataError) as caught:
        datasets.spambase()
    assert f"Save {next(iter(SOURCES['spambase'].urls))} as {server.cache / 'spambase.data'}" in str(
        caught.value
    )
    assert not list(server.cache.iterdir())
    (server.cache / "spambase.data").write_bytes(body)
    assert_array_equal(datasets.spambase()[0], table[:, :-1])


@pytest.mark.parametrize("first", [None, b"<html>Sign in</html>"])
def test_the_second_address_serves_when_the_first_fails(server, spam, first):
    table, body = spam
    server.files |= {"spambase": first, "second/spambase": b"% e-mails\n@relation spambase\n\n@data\n" + body}
    assert_array_equal(datasets.spambase()[0], table[:, :-1])
    assert [path.name for path in server.cache.iterdir()] == ["spambase.arff"]


def test_the_users_folder_is_never_filled(server, monkeypatch, tmp_path):
    monkeypatch.setenv("BILEVEL_DATA", str(tmp_path))
    with pytest.raises(bl.DataError, match=r"has no mnist\.npz"):
        datasets.mnist()
    assert server.requests == 0


def test_mnist_is_kept_as_an_archive(server, monkeypatch):
    table = np.random.default_rng(0).integers(0, 256, (4, 785), dtype=np.uint8)
    expect(monkeypatch, "mnist", table)
    rows = "".join(",".join(map(str, row)) + "\n" for row in table)
    server.files["second/mnist"] = (
        f"% digits\n@relation mnist\n\n@attribute pixel1 real\n@data\n{rows}".encode()
    )
    monkeypatch.setattr("bilevel.datasets.sources.MNIST_TRAIN_ROWS", 3)
    for _ in range(2):
        assert_array_equal(datasets.mnist()[0][0], table[:, :-1] / 255)
    assert [path.name for path in server.cache.iterdir()] == ["mnist.npz"]


def test_the_publishers_formats_pass_the_real_checks(data_dir, server):
    server.files["red"] = (data_dir / "winequality-red.csv").read_bytes()
    server.files["spambase"] = (data_dir / "spambase.csv").read_bytes().partition(b"\n")[2]
    assert len(datasets.wine_quality()[0]) == 1599
    assert len(datasets.spambase()[0]) == 4601


@pytest.mark.parametrize("source", ["first", "second", "lter"])
def test_every_table_of_lake_mendota_gives_both_records(data_dir, server, source):
    record = np.genfromtxt(data_dir / "mendota_ice.csv", delimiter=",", skip_header=1)
    if source == "first":
        server.files["mendota"] = (data_dir / "ice-raw.csv").read_bytes()
    elif source == "second":
        lines = ["year,days", *(f"{year:g},{days:g}" for year, days, _ in record)]
        server.files["second/mendota"] = "\n".join(lines).encode()
    else:
        lines = ["lakeid,season,iceon,ice_on,iceoff,ice_off,ice_duration,year4", '"ME",,,,,,,1852']
        for k, lake in enumerate(("ME", "MO")):
            lines += [f'"{lake}",,,,,,{days + k:g},{year:g}' for year, _, days in record[:165]]
        server.cache.mkdir()
        (server.cache / "ntl33.csv").write_text("\n".join(lines))
    for k, column in ((1, "days"), (2, "days_ntl")):
        assert_array_equal(datasets.mendota(column, years=None)[1], record[:165, k])
