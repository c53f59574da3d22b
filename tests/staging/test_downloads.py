"""`env.stage(url)`, against a server on loopback."""

import _thread
import email.utils
import errno
import gzip
import hashlib
import os
import random
import shutil
import socket
import threading
import time
import traceback
import zlib
from pathlib import Path

import pytest

import nbenv
from nbenv._machine.hosts.platforms import KAGGLE
from nbenv._project.drive.google_drive import Drive
from nbenv._staging import download, urls
from nbenv._staging.stage import stage
from nbenv._staging.urls import Url
from nbenv._staging.web import RETRIES
from tests.release.test_docs import examples
from tests.rig import needs
from tests.rig.web import Page, Web
from tests.staging.test_archives import FILES, contents, tarred, zipped

BODY, OTHER = (random.Random(seed).randbytes(2 << 20) for seed in (1, 2))
SHA256 = hashlib.sha256(BODY).hexdigest()
CUT = len(BODY) * 3 // 4
TOKEN = "s3cr3t-t0ken"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{SHA256}\nsize {len(BODY)}\n".encode()


@pytest.fixture
def web(monkeypatch):
    def only_loopback(host, *rest, look_up=socket.getaddrinfo):
        assert host == "127.0.0.1"
        return look_up(host, *rest)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("nbenv._staging.web.RETRIES", RETRIES.new(total=2, backoff_factor=0.0005))
    server = Web()
    yield server
    server.close()


def downloads(env):
    return sorted(path.name for path in env.paths.data.glob("downloads/*/[!.]*"))


def test_an_archive_is_kept_and_a_new_runtime_needs_no_network(web, env):
    url = web.add("/sets/pets.zip", zipped(FILES))
    assert contents(env.stage(url)) == FILES
    assert downloads(env) == ["pets.zip"]
    shutil.rmtree(env.paths.scratch)
    assert contents(nbenv.setup(show=False).stage(url)) == FILES
    assert len(web.requests) == 1


def keep(env, key, name, content):
    """Leaves a download as nbenv 0.2 did."""
    folder = env.paths.data / "downloads" / key
    folder.mkdir(parents=True)
    (folder / name).write_bytes(content)
    (folder / ".download.json").write_text(f'{{"name": "{name}", "size": {len(content)}, "version": null}}')
    return folder / name


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("http://127.0.0.1:9/a.csv?id=1", "061748e2d4e9"),
        ("https://www.dropbox.com/scl/fi/x/a.csv?rlkey=k&st=s&dl=1", "33cdfee39b64"),
        ("https://github.com/o/r/blob/main/a.csv?raw=true", "feb39958f8c9"),
    ],
)
def test_a_download_as_an_earlier_release_left_it_is_found(web, env, url, key):
    kept = keep(env, key, "a.csv", b"1,2")
    assert env.stage(url) == kept


@pytest.mark.parametrize(
    ("headers", "sha256"), [({}, SHA256), ({"ETag": None, "Last-Modified": "Monday"}, None), ({"ETag": None}, SHA256)]
)
def test_a_cut_transfer_goes_on_within_the_call(web, env, headers, sha256):
    url = web.add("/a.bin", BODY, headers=headers, cuts=[100_000 * n for n in range(1, 8)])
    assert env.stage(url, sha256=sha256).read_bytes() == BODY
    assert len(web.requests) == 8
    assert web.sent < 1.1 * len(BODY)


def test_and_across_calls(web, env):
    url = web.add("/a.bin", BODY, cuts=[CUT], then=Page(status=503))
    with pytest.raises(nbenv.NbenvError, match=r"stopped after 2 MiB.*503.*again to go on"):
        env.stage(url)
    assert downloads(env) == []
    web.add("/a.bin", BODY)
    assert env.stage(url, sha256=SHA256).read_bytes() == BODY
    assert web.sent < 1.1 * len(BODY)


@pytest.mark.parametrize(
    ("headers", "ranges"),
    [({}, "yes"), ({}, "blindly"), ({}, "no"), ({"ETag": None}, "yes"), ({"ETag": 'W/"weak"'}, "blindly")],
)
def test_pieces_of_two_versions_are_never_joined(web, env, headers, ranges):
    url = web.add("/a.bin", OTHER, headers=headers, cuts=[CUT], then=Page(BODY, headers=headers, ranges=ranges))
    assert env.stage(url).read_bytes() == BODY


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (OTHER[: CUT // 2] + BODY[CUT // 2 :], Page(BODY, headers={"ETag": None}, ranges="blindly")),
        (OTHER, Page(BODY, headers={"ETag": '"1"'})),
        (
            OTHER,
            Page(
                BODY[CUT:],
                headers={"Content-Range": f"bytes {CUT}-{len(BODY) - 1}/{len(BODY)}"},
                ranges="no",
                then=Page(BODY),
            ),
        ),
    ],
    ids=["the rest has no version", "the version stays", "a part comes as 200"],
)
def test_nor_when_the_server_hides_the_change(web, env, before, after):
    url = web.add("/a.bin", before, headers={"ETag": '"1"'}, cuts=[CUT], then=after)
    assert env.stage(url).read_bytes() == BODY


def test_a_transfer_goes_on_where_files_cannot_be_appended_to(web, env, monkeypatch):
    def like_a_databricks_volume(path, mode="r", *rest, open=Path.open, **options):
        if "a" in mode or "+" in mode:
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        return open(path, mode, *rest, **options)

    monkeypatch.setattr(Path, "open", like_a_databricks_volume)
    staged = env.stage(web.add("/a.bin", BODY, cuts=[300_000, CUT]), sha256=SHA256)
    assert staged.read_bytes() == BODY
    assert web.sent < 1.1 * len(BODY)
    assert sorted(path.name for path in staged.parent.iterdir()) == [".download.json", "a.bin"]


@pytest.mark.parametrize(
    "stuck",
    [
        {"stalls": "before"},
        {"stalls": "within", "cuts": [100]},
        {"stalls": "within", "cuts": [CUT], "headers": {"Content-Length": None}},
        {"status": 429, "headers": {"Retry-After": 200}},
    ],
)
@pytest.mark.timeout(40)  # less than the wait for a silent server
@pytest.mark.filterwarnings("ignore:.*gave no length")
def test_it_works_again_after_stop(web, env, stuck):
    def press_stop():
        while not web.requests:
            time.sleep(0.01)
        time.sleep(0.1)
        _thread.interrupt_main()

    url = web.add("/a.bin", BODY, **stuck, then=Page(BODY))
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=press_stop).start()
        env.stage(url)
    assert downloads(env) == []
    assert env.stage(url).read_bytes() == BODY


@pytest.mark.parametrize(
    ("status", "asked", "least", "most"), [(429, "10", 10, 10), (503, "in a minute", 50, 60), (429, "soon", 0, 0.001)]
)
def test_it_waits_as_long_as_the_server_asks(web, env, monkeypatch, status, asked, least, most):
    waits = []

    monkeypatch.setattr(download, "sleep_unless_abandoned", waits.append)
    asked = email.utils.formatdate(time.time() + 60, usegmt=True) if asked == "in a minute" else asked
    url = web.add("/a.bin", status=status, headers={"Retry-After": asked}, then=Page(b"ok"))
    assert env.stage(url).read_bytes() == b"ok"
    assert len(waits) == 1
    assert least <= waits[0] <= most
    assert {request["User-Agent"] for request in web.requests} == {f"nbenv/{nbenv.__version__}"}


@pytest.mark.parametrize(
    ("status", "limit", "wait"),
    [
        (429, '"resolvers";r=0;t=55', 56),
        (429, '"resolvers";r=0;t=300', 301),
        (429, '"api";r=9;t=200, "resolvers"; r=0; t=20', 21),
        (429, '"resolvers";r=10;t=55', 7),
        (429, '"resolvers";r=0;t=soon', 7),
        (503, '"resolvers";r=0;t=55', 7),
    ],
)
def test_it_waits_until_hugging_face_allows_more_requests(web, env, monkeypatch, status, limit, wait):
    waits = []
    monkeypatch.setattr(download, "sleep_unless_abandoned", waits.append)
    url = web.add("/a.bin", status=status, headers={"RateLimit": limit, "Retry-After": 7}, then=Page(b"ok"))
    assert env.stage(url).read_bytes() == b"ok"
    assert waits == [wait]


def test_a_change_that_only_the_hash_shows_starts_over(web, env):
    same = {"ETag": '"same"'}
    url = web.add("/a.bin", OTHER[:99] + BODY[99:], headers=same, cuts=[CUT], then=Page(BODY, headers=same))
    assert env.stage(url, sha256=SHA256).read_bytes() == BODY


def test_progress_earns_a_download_new_attempts(web, env):
    def busy_twice(then):
        return Page(status=503, then=Page(status=503, then=then))

    url = web.add("/a.bin")
    web.pages["/a.bin"] = busy_twice(Page(BODY, cuts=[CUT], then=busy_twice(Page(BODY))))
    assert env.stage(url).read_bytes() == BODY
    assert len(web.requests) == 6


def test_a_server_that_always_cuts_is_given_up_on(web, env):
    with pytest.raises(nbenv.NbenvError, match="download stopped"):
        env.stage(web.add("/a.bin", BODY, ranges="no", cuts=[CUT] * 99))
    assert len(web.requests) == 4
    assert downloads(env) == []


def test_a_wrong_hash_keeps_nothing_new_and_loses_nothing_old(web, env):
    url = web.add("/a.bin", OTHER)
    with pytest.raises(nbenv.NbenvError, match=f"SHA-256 is {hashlib.sha256(OTHER).hexdigest()}, not {SHA256}"):
        env.stage(url, sha256=SHA256)
    assert list(env.paths.data.glob("downloads/*")) == []
    old = env.stage(url)
    with pytest.raises(nbenv.NbenvError, match="SHA-256"):
        env.stage(url, sha256=SHA256)
    assert env.stage(url) == old
    assert old.read_bytes() == OTHER
    assert len(web.requests) == 3
    web.add("/a.bin", status=404)
    with pytest.raises(nbenv.NbenvError, match=r"copy that is kept has the SHA-256 .* and the server answered 404"):
        env.stage(url, sha256=SHA256)
    web.add("/a.bin", BODY)
    with pytest.warns(UserWarning, match="a.bin.earlier-1"):
        assert env.stage(url, sha256=SHA256).read_bytes() == BODY
    assert old.with_name("a.bin.earlier-1").read_bytes() == OTHER


def test_a_kept_file_that_was_cut_is_not_taken_for_whole(web, env):
    url = web.add("/a.bin", BODY)
    env.stage(url).write_bytes(BODY[:9])
    with pytest.warns(UserWarning, match="downloaded again"):
        assert env.stage(url).read_bytes() == BODY


def test_with_no_length_and_no_hash_there_is_a_warning(web, env):
    with pytest.warns(UserWarning, match="gave no length"):
        assert env.stage(web.add("/a.bin", BODY, headers={"Content-Length": None})).read_bytes() == BODY


PACKED = gzip.compress(BODY, 1)


@pytest.mark.parametrize(
    ("name", "encoding", "sent", "wanted"),
    [
        ("a.csv", "x-gzip", gzip.compress(b"1,") + gzip.compress(bytes(1 << 20)), b"1," + bytes(1 << 20)),
        ("a.csv", "deflate", zlib.compress(b"1,2"), b"1,2"),
        ("a.csv", "deflate", zlib.compress(b"1,2")[2:-4], b"1,2"),
        ("a.csv", "deflate, gzip", gzip.compress(zlib.compress(b"1,2")), b"1,2"),
        ("a.csv", "UTF-8", b"1,2", b"1,2"),
        ("a.csv", None, b"", b""),
        ("a.csv.gz", "gzip", PACKED, PACKED),
        ("a.csv.gz", "gzip", gzip.compress(PACKED, 1), PACKED),
        ("a.csv.zst", "zstd", b"\x28\xb5\x2f\xfd", b"\x28\xb5\x2f\xfd"),
    ],
    ids=range(9),
)
def test_content_encoding(web, env, name, encoding, sent, wanted):
    assert env.stage(web.add(f"/{name}", sent, headers={"Content-Encoding": encoding})).read_bytes() == wanted


def test_a_compressed_answer_that_is_cut_starts_over(web, env):
    assert env.stage(web.add("/a.csv", BODY, compress=True, cuts=[CUT])).read_bytes() == BODY


@pytest.mark.parametrize(
    ("encoding", "sent", "words"),
    [
        ("gzip", PACKED[:CUT], "cut short"),
        ("gzip", PACKED[:-4], "cut short"),
        ("gzip", PACKED[:-8] + bytes(8), "damaged"),
        ("deflate", zlib.compress(BODY, 1)[:CUT], "cut short"),
        ("zstd", b"\x28\xb5\x2f\xfd", "compressed it with zstd"),
        ("br", b"1", "compressed it with br"),
    ],
    ids=range(6),
)
def test_what_is_cut_or_still_encoded_is_not_taken_for_the_file(web, env, encoding, sent, words):
    with pytest.raises(nbenv.NbenvError, match=words):
        env.stage(web.add("/a.csv", sent, headers={"Content-Encoding": encoding}))
    assert downloads(env) == []


def test_a_git_lfs_pointer_is_not_the_file(web, env):
    url = web.add("/a.pt", POINTER)
    keep(env, Url(url).key_as_typed, "a.pt", POINTER)
    with pytest.raises(nbenv.NbenvError, match=r"only a Git LFS pointer.*github\.com"):
        env.stage(url)
    web.add("/a.pt", status=404)
    with pytest.raises(nbenv.NbenvError, match="the copy that is kept is only a Git LFS pointer, and the server"):
        env.stage(url)
    web.add("/a.pt", BODY)
    with pytest.warns(UserWarning, match="downloaded again"):
        assert env.stage(url).read_bytes() == BODY

    (env.paths.data / "cloned.zip").write_bytes(POINTER)
    with pytest.raises(nbenv.NbenvError, match="git lfs pull"):
        env.stage("cloned.zip")
    assert env.stage(web.add("/b.pt", POINTER), sha256=hashlib.sha256(POINTER).hexdigest()).read_bytes() == POINTER
    assert env.stage(web.add("/spec.txt", POINTER + b"is an example.")).read_bytes().endswith(b"example.")


@pytest.mark.parametrize(
    ("page", "file"),
    [
        ("www.dropbox.com/scl/fi/x/a.zip?rlkey=k&st=s&dl=0", "www.dropbox.com/scl/fi/x/a.zip?rlkey=k&st=s&dl=1"),
        ("dropbox.com/s/x/a%20b.zip", "dropbox.com/s/x/a%20b.zip?dl=1"),
        ("github.com/o/r/blob/main/blob/a.csv", "github.com/o/r/raw/main/blob/a.csv"),
        ("huggingface.co/o/r/blob/main/a.pt?download=true", "huggingface.co/o/r/resolve/main/a.pt?download=true"),
        ("hf.co/datasets/o/r/raw/main/raw/a.csv", "huggingface.co/datasets/o/r/resolve/main/raw/a.csv"),
        ("huggingface.co/gpt2/blob/main/a.pt", "huggingface.co/gpt2/resolve/main/a.pt"),
        ("huggingface.co/datasets/o/raw/blob/main/a.csv", "huggingface.co/datasets/o/raw/resolve/main/a.csv"),
        ("huggingface.co/kernels/o/r/blob/main/a.so", "huggingface.co/kernels/o/r/resolve/main/a.so"),
        ("huggingface.co/datasets/o/r/resolve/main/raw/x/a.csv", None),
        ("huggingface.co/buckets/o/raw/resolve/a.csv", None),
        ("github.com/o/r/releases/download/blob/a.zip", None),
        ("github.com/o/blob/archive/main.zip", None),
        ("github.com.example.org/o/r/blob/main/a.csv?dl=0", None),
    ],
)
def test_a_link_to_a_page_becomes_one_to_the_file(page, file):
    assert Url(f"https://{page}").text == f"https://{file or page}"
    assert Url(f"https://{page}").key == Url(f"https://{file or page}").key


def test_a_dropbox_link_that_was_shared_anew_is_the_same_download():
    first, second, other = (
        Url(f"https://www.dropbox.com/scl/fi/x/a?{q}") for q in ("rlkey=1&st=a", "rlkey=1&st=b&dl=0", "rlkey=2")
    )
    assert first.key == second.key != other.key


def test_where_the_hugging_face_token_may_go():
    others = ("http://huggingface.co", "https://huggingface.co:8443", "https://huggingface.co.example.org")
    others += (
        "https://huggingface.co@example.org",
        "https://example.org\\@huggingface.co",
        "https://cdn.huggingface.co",
    )
    assert [start for start in others if Url(f"{start}/a").takes_hf_token] == []
    assert Url("https://HuggingFace.co/a").takes_hf_token
    assert Url("http://hf.co/o/r/blob/main/a").takes_hf_token


def test_a_redirect_to_another_name_of_hugging_face_gets_no_token():
    others = ("http://huggingface.co", "https://hf.co", "https://jane@huggingface.co")
    assert [start for start in others if urls.may_get_hf_token(f"{start}/o/r/resolve/main/a")] == []


@pytest.fixture
def hub(web, monkeypatch):
    """A second server, which stands for Hugging Face. `web` is then another origin."""
    server = Web()
    monkeypatch.setattr(urls, "HF_TOKEN_GOES_TO", (f"http://127.0.0.1:{server.server_port}",))
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}\n")
    yield server
    server.close()


def redirect(server, path, to):
    return server.add(path, status=307, headers={"Location": to})


def tokens_sent_to(server):
    return [request["Authorization"] for request in server.requests]


def test_the_hugging_face_token_follows_redirects_within_its_origin_alone(web, hub, env, tmp_path):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login jane password old")
    os.environ["NETRC"] = str(tmp_path / "netrc")
    cached = redirect(hub, "/cache/a.bin", web.add("/a.bin", b"1"))
    redirect(hub, "/renamed/a.bin", cached)
    assert env.stage(redirect(hub, "/old/a.bin", "/renamed/a.bin")).read_bytes() == b"1"
    assert tokens_sent_to(hub) == [f"Bearer {TOKEN}"] * 3
    assert tokens_sent_to(web) == [None]


def test_another_origin_cannot_choose_where_the_token_goes(web, hub, env):
    away = redirect(web, "/away", hub.add("/private", status=401))
    with pytest.raises(nbenv.NbenvError, match="needs a login"):
        env.stage(away)
    with pytest.raises(nbenv.NbenvError, match="another host, which gets no HF_TOKEN"):
        env.stage(redirect(hub, "/a.bin", away))
    assert tokens_sent_to(hub) == [None, f"Bearer {TOKEN}", None]
    assert tokens_sent_to(web) == [None, None]


def test_a_refused_hugging_face_token_is_explained_and_never_shown(hub, env):
    gated = redirect(hub, "/renamed", hub.add("/gated", status=401))
    for token, words in ((TOKEN, "HF_TOKEN is valid"), (f"{TOKEN}\nx", "Copy it again"), ("", "env.secret")):
        os.environ["HF_TOKEN"] = token
        with pytest.raises(nbenv.NbenvError, match=words) as caught:
            env.stage(gated)
        assert TOKEN not in "".join(traceback.format_exception(caught.value))


def test_redirects_and_urls_that_share_a_name(web, env):
    for number in "12":
        web.add(f"/store/{number}/set.tgz", tarred({number: b""}, "gz"))
        url = web.add(f"/get.php?id={number}", status=302, headers={"Location": f"/store/{number}/set.tgz"})
        assert contents(env.stage(url)) == {number: b""}
    assert downloads(env) == ["set.tgz", "set.tgz"]


def test_a_link_that_was_signed_anew_is_the_same_download():
    first, second, other = (Url(f"http://127.0.0.1/a?{q}") for q in ("v=1&se=1&sig=a", "v=1&se=2&sig=b", "v=2&sig=a"))
    assert first.key == second.key != other.key


@pytest.mark.parametrize(
    ("offered", "name"),
    [
        *[('filename="../../up.csv"', "up.csv"), ('filename="..\\\\up.csv"', "up.csv"), ('filename=".."', "get")],
        *[("filename=.partial", "partial"), ("filename=C:a?.csv", "C_a_.csv"), ("filename=nul.csv", "_nul.csv")],
        *[("filename=_.csv; filename*=UTF-8''%E5%9B%BE.csv", "图.csv"), ("filename*=UTF-8''..%2Fa%00.csv", "a_.csv")],
        *[('filename="图.csv"'.encode().decode("latin-1"), "图.csv"), ("filename=é.csv", "é.csv")],
        *[(f"filename={TOKEN}.csv", "_.csv"), (f"filename={'n' * 300}.csv", f"{'n' * 196}.csv")],
    ],
)
def test_the_servers_name_stays_in_its_folder(web, env, offered, name):
    url = web.add(f"/get?token={TOKEN}", b"1", headers={"Content-Disposition": f"attachment; {offered}"})
    staged = env.stage(url)
    assert staged.name == name
    assert staged.parents[1] == env.paths.data / "downloads"
    assert not any(TOKEN in str(path) or TOKEN.encode() in data for path, data in contents(env.paths.data).items())


REFUSED = {
    "404 Not Found": {"status": 404},
    "403 Forbidden. The link needs a login": {"status": 403},
    "asks for a wait of 1 h 00 min": {"status": 429, "headers": {"Retry-After": 3600}},
    "a web page": {"body": b"\n<!DOCTYPE html>Sign in"},
    "a login page": {"body": b"<head>Sign in", "headers": {"Content-Type": "text/html"}},
    "redirects in a circle": {"status": 302, "headers": {"Location": f"a.zip?token={TOKEN}"}},
    "not a valid web address": {"status": 302, "headers": {"Location": f"ftp://127.0.0.1/{TOKEN}"}},
    "needs at least 1024 TiB": {"headers": {"Content-Length": 1 << 50}, "body": BODY},
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_refusal_is_clear_keeps_nothing_and_shows_no_token(web, env, words):
    url = web.add(f"/{TOKEN}/a.zip?token={TOKEN}", **REFUSED[words]).replace("//", f"//jane:{TOKEN}@")
    with pytest.raises(nbenv.NbenvError, match=rf"127\.0\.0\.1:\d+/…/a\.zip: .*{words}") as caught:
        env.stage(url)
    assert TOKEN not in "".join(traceback.format_exception(caught.value))
    assert list(env.paths.data.glob("downloads/*")) == []


def test_a_web_page_can_be_asked_for(web, env):
    assert env.stage(web.add("/book.html", b"<html>")).read_text() == "<html>"


def test_a_damaged_download_says_what_to_delete(web, env):
    with pytest.raises(nbenv.NbenvError, match=r"damaged.*delete .*downloads"):
        env.stage(web.add("/a.zip", zipped(FILES)[:-99]))


@pytest.mark.parametrize("path", ["file/d/1AbC/view?usp=sharing", "open?id=1AbC", "drive/folders/1AbC"])
def test_a_drive_share_link_is_refused_unasked(web, env, path):
    with pytest.raises(nbenv.NbenvError, match=r"share link.*gdown"):
        env.stage(f"https://drive.google.com/{path}")
    assert not Url("https://drive.google.com/uc?id=1AbC").is_drive_share_link


def test_no_network_names_kaggles_switch(web, env):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/a.zip?token={TOKEN}"
        with pytest.raises(nbenv.NbenvError, match=r"cannot be reached.*Settings > Internet") as caught:
            stage(url, env.paths, KAGGLE, Drive(), None)
    assert TOKEN not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("url", [f"s3://a:{TOKEN}@bucket/a.zip", f"http://127.0.0.1:{TOKEN}/", f"http:///{TOKEN}"])
def test_a_url_that_is_not_ours_to_fetch(web, env, url):
    with pytest.raises(ValueError, match="URL") as caught:
        env.stage(url)
    assert TOKEN not in str(caught.value)


def test_ranks_download_once_and_a_killed_one_is_resumed(web, machine):
    needs.linux()
    url = web.add("/a.bin", BODY, pause=0.02)
    found = machine.run(f"""
        import multiprocessing, time
        env, fork = nbenv.setup(show=False), multiprocessing.get_context("fork")
        def rank(number): return env.stage({url!r}, sha256={SHA256!r}).stat().st_size
        (doomed := fork.Process(target=rank, args=[0])).start()
        while not any(path.stat().st_size for path in env.paths.data.glob("downloads/*/.partial")): time.sleep(0.01)
        doomed.kill()
        tell(fork.Pool(4).map(rank, range(4)))
    """)
    assert found == [len(BODY)] * 4
    assert ["Range" in request for request in web.requests] == [False, True]


def test_on_colab_it_shows_a_bar_survives_an_interrupt_and_is_kept_on_drive(colab):
    start = "import nbenv, os, signal, threading; env = nbenv.setup('pets', show=False)\n"
    kernel = colab.kernel()
    kernel.run(f"""{start}
from tests.rig.web import Web
web = Web(); url = web.add('/a.bin', bytes(4 << 20), pause=0.04)""")
    stopped = kernel.attempt("threading.Timer(0.8, os.kill, [os.getpid(), signal.SIGINT]).start(); env.stage(url)")
    assert stopped.error.startswith("KeyboardInterrupt")
    assert "Downloading a.bin: 100%" in kernel.run("env.stage(url)").stdout
    url = kernel.value("url")
    kernel.run("env.flush()")
    later = colab.kernel()  # its loopback is its own, so the server is out of reach
    later.run(f"{start}staged = env.stage({url!r})")
    assert later.value("[staged.is_relative_to(env.paths.scratch), staged.stat().st_size]") == [True, 4 << 20]


def test_the_example_in_the_manual(web, env):
    [example], archive, variables = examples("data.md", "py"), gzip.compress(tarred(FILES)), {"env": env}
    example = example.replace("https://example.org/flowers.tgz", web.add("/flowers.tgz", archive))
    exec(example.replace("4c54ace7…", hashlib.sha256(archive).hexdigest()), variables)
    assert contents(variables["flowers"]) == FILES
