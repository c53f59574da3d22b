"""`env.stage(url)`, against a server on loopback."""

import gzip
import hashlib
import random
import shutil
import socket
import traceback

import pytest

import nbenv
from nbenv._hosts.platforms import KAGGLE
from nbenv._storage.drive import Drive
from nbenv._storage.staging import fetch, stage
from nbenv._storage.staging.urls import Url
from tests.files.test_archives import FILES, contents, tarred, zipped
from tests.release.test_docs import examples
from tests.rig import needs
from tests.rig.web import Page, Web

BODY, OTHER = (random.Random(seed).randbytes(2 << 20) for seed in (1, 2))
SHA256 = hashlib.sha256(BODY).hexdigest()
CUT = len(BODY) * 3 // 4
TOKEN = "s3cr3t-t0ken"


@pytest.fixture
def web(monkeypatch):
    def only_loopback(host, *rest, look_up=socket.getaddrinfo):
        assert host == "127.0.0.1"
        return look_up(host, *rest)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(fetch, "PAUSES", (0.001, 0.001))
    server = Web()
    yield server
    server.close()


def downloads(env):
    return sorted(path.name for path in env.paths.data.glob("downloads/*/[!.]*"))


def test_an_archive_is_kept_and_a_new_runtime_needs_no_network(web, env):
    url = web.add("/sets/pets.zip", zipped(FILES))
    assert contents(env.stage(url)) == FILES and downloads(env) == ["pets.zip"]
    shutil.rmtree(env.paths.scratch)
    assert contents(nbenv.setup(show=False).stage(url)) == FILES and len(web.requests) == 1


def test_a_download_as_this_release_leaves_it_is_found(web, env):
    folder = env.paths.data / "downloads" / "061748e2d4e9"
    folder.mkdir(parents=True)
    (folder / "a.csv").write_text("1,2")
    (folder / ".download.json").write_text('{"name": "a.csv", "size": 3, "version": null}')
    assert env.stage("http://127.0.0.1:9/a.csv?id=1") == folder / "a.csv"


@pytest.mark.parametrize(
    ("headers", "sha256"), [({}, SHA256), ({"ETag": None, "Last-Modified": "Monday"}, None), ({"ETag": None}, SHA256)]
)
def test_a_cut_transfer_goes_on_within_the_call(web, env, headers, sha256):
    url = web.add("/a.bin", BODY, headers=headers, cuts=[100_000 * n for n in range(1, 8)])
    assert env.stage(url, sha256=sha256).read_bytes() == BODY
    assert len(web.requests) == 8 and web.sent < 1.1 * len(BODY)


def test_and_across_calls(web, env):
    url = web.add("/a.bin", BODY, cuts=[CUT], then=Page(status=503))
    with pytest.raises(nbenv.NbenvError, match=r"stopped after 2 MiB.*503.*again to go on"):
        env.stage(url)
    assert downloads(env) == []
    web.add("/a.bin", BODY)
    assert env.stage(url, sha256=SHA256).read_bytes() == BODY and web.sent < 1.1 * len(BODY)


@pytest.mark.parametrize(
    ("headers", "ranges"),
    [({}, "yes"), ({}, "blindly"), ({}, "no"), ({"ETag": None}, "yes"), ({"ETag": 'W/"weak"'}, "blindly")],
)
def test_pieces_of_two_versions_are_never_joined(web, env, headers, ranges):
    url = web.add("/a.bin", OTHER, headers=headers, cuts=[CUT], then=Page(BODY, headers=headers, ranges=ranges))
    assert env.stage(url).read_bytes() == BODY


def test_a_change_that_only_the_hash_shows_starts_over(web, env):
    same = {"ETag": '"same"'}
    url = web.add("/a.bin", OTHER, headers=same, cuts=[CUT], then=Page(BODY, headers=same))
    assert env.stage(url, sha256=SHA256).read_bytes() == BODY


def test_progress_earns_a_download_new_attempts(web, env):
    def busy_twice(then):
        return Page(status=503, then=Page(status=503, then=then))

    url = web.add("/a.bin")
    web.pages["/a.bin"] = busy_twice(Page(BODY, cuts=[CUT], then=busy_twice(Page(BODY))))
    assert env.stage(url).read_bytes() == BODY and len(web.requests) == 6


def test_a_server_that_always_cuts_is_given_up_on(web, env):
    with pytest.raises(nbenv.NbenvError, match="download stopped"):
        env.stage(web.add("/a.bin", BODY, ranges="no", cuts=[CUT] * 99))
    assert len(web.requests) == 4 and downloads(env) == []


def test_a_wrong_hash_keeps_nothing_new_and_loses_nothing_old(web, env):
    url = web.add("/a.bin", OTHER)
    with pytest.raises(nbenv.NbenvError, match=f"SHA-256 is {hashlib.sha256(OTHER).hexdigest()}, not {SHA256}"):
        env.stage(url, sha256=SHA256)
    assert list(env.paths.data.glob("downloads/*")) == []
    old = env.stage(url)
    with pytest.raises(nbenv.NbenvError, match="SHA-256"):
        env.stage(url, sha256=SHA256)
    assert env.stage(url) == old and old.read_bytes() == OTHER and len(web.requests) == 3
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


def test_content_encoding(web, env):
    assert env.stage(web.add("/a.csv", BODY, compress=True, cuts=[CUT])).read_bytes() == BODY
    packed = gzip.compress(b"1,2")
    assert env.stage(web.add("/a.csv.gz", packed, headers={"Content-Encoding": "gzip"})).read_bytes() == packed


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
        *[(f"filename={TOKEN}.csv", "_.csv"), (f"filename={'n' * 300}.csv", f"{'n' * 196}.csv")],
    ],
)
def test_the_servers_name_stays_in_its_folder(web, env, offered, name):
    url = web.add(f"/get?token={TOKEN}", b"1", headers={"Content-Disposition": f"attachment; {offered}"})
    staged = env.stage(url)
    assert staged.name == name and staged.parents[1] == env.paths.data / "downloads"
    assert not any(TOKEN in str(path) or TOKEN.encode() in data for path, data in contents(env.paths.data).items())


REFUSED = {
    "404 Not Found": {"status": 404},
    "403 Forbidden. The link needs a login": {"status": 403},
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
    assert found == [len(BODY)] * 4 and ["Range" in request for request in web.requests] == [False, True]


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
