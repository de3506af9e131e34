"""The user cache's folder: its entries, its bound, its safety and its commands."""

import errno
import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import TESTS

import searchpolicy as sp
from searchpolicy.records.user_cache import keys, settings, store
from searchpolicy.records.user_cache.keys import key_of
from searchpolicy.records.user_cache.store import Store
from searchpolicy.records.user_cache.tuned import Measured

KEY = key_of("a")


@pytest.fixture
def blob(tmp_path):
    (tmp_path / "blob").write_bytes(bytes(range(256)) * 40)
    return tmp_path / "blob"


def test_an_entry_comes_back_with_its_files(user_cache, blob, tmp_path):
    assert user_cache.fetch("code", KEY, str, [tmp_path / "copy"]) is None
    assert user_cache.keep("code", KEY, "facts", [blob])
    assert user_cache.fetch("code", KEY, str, [tmp_path / "copy"]) == "facts"
    assert (tmp_path / "copy").read_bytes() == blob.read_bytes()
    assert user_cache.fetch("code", KEY, int, [tmp_path / "copy"]) is None
    modes = [
        path.stat().st_mode & 0o777 for path in (user_cache.folder, *user_cache.folder.iterdir())
    ]
    assert modes == [0o700, 0o600]


def test_entries_of_the_first_format_still_open(user_cache, tmp_path):
    for path in (TESTS / "fixtures" / "user-cache-v1").iterdir():
        shutil.copyfile(path, user_cache.folder / path.name)
        (user_cache.folder / path.name).chmod(0o600)
    assert user_cache.fetch("code", "0" * 64, bool, [tmp_path / "code"])
    assert (tmp_path / "code").read_text() == "object code\n"
    (measured,) = user_cache.fetch("tuning", "0" * 64, list[Measured])
    assert (measured.steps, measured.seconds) == ([["AN", 2, 0, 3]], 0.001)
    assert not measured.is_current


DAMAGES = {
    "a flipped bit": lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "other facts": lambda data: data.replace(b'facts"}', b'fakes"}'),
    "cut short": lambda data: data[:-1],
    "longer": lambda data: data + b"\0",
    "empty": lambda data: b"",
    "a later format": lambda data: data.replace(b"cache 1 ", b"cache 2 "),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_a_miss_and_is_replaced(user_cache, blob, tmp_path, damage):
    user_cache.keep("code", KEY, "facts", [blob])
    (entry,) = user_cache.entries()
    entry.path.write_bytes(DAMAGES[damage](entry.path.read_bytes()))
    assert user_cache.fetch("code", KEY, str, [tmp_path / "copy"]) is None
    assert not (tmp_path / "copy").exists()
    user_cache.keep("code", KEY, "facts", [blob])
    assert user_cache.fetch("code", KEY, str, [tmp_path / "copy"]) == "facts"


def test_an_entry_under_another_name_is_a_miss(user_cache):
    user_cache.keep("check", KEY, "passed")
    user_cache.entries()[0].path.rename(user_cache.folder / f"check-{key_of('b')}")
    assert user_cache.fetch("check", key_of("b"), str) is None


def test_what_others_can_write_is_not_trusted(user_cache):
    user_cache.keep("check", KEY, "passed")
    user_cache.entries()[0].path.chmod(0o666)
    assert user_cache.fetch("check", KEY, str) is None
    user_cache.folder.chmod(0o777)
    with pytest.warns(UserWarning, match="other users can write"):
        assert settings.user_cache() is None


def test_the_least_recently_used_go_first_and_tuning_last(user_cache, blob, tmp_path):
    small = Store(user_cache.folder, 64 << 10)
    small.keep("tuning", KEY, [])
    for n in range(12):
        small.keep("code", key_of(n), True, [blob])
        for entry in small.entries():
            os.utime(entry.path, (entry.used - 10, entry.used - 10))
        assert small.fetch("code", key_of(0), bool, [tmp_path / "copy"])
        assert sum(entry.size for entry in small.entries()) <= small.limit
    held = [n for n in range(12) if small.has("code", key_of(n))]
    assert held == [0, *range(13 - len(held), 12)]
    assert len(held) > 2
    assert small.has("tuning", KEY)
    assert not small.keep("model", KEY, True, [blob] * 4)


def test_a_disk_that_is_full_or_cannot_be_written_only_warns(user_cache, blob, monkeypatch):
    def fail(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        yield

    monkeypatch.setattr(store, "_chunks", fail)
    with pytest.warns(UserWarning, match="No space left"):
        assert not user_cache.keep("code", KEY, True, [blob])
    assert not [*user_cache.folder.iterdir()]
    monkeypatch.setenv("SEARCHPOLICY_CACHE_DIR", str(blob / "inside"))
    with pytest.warns(UserWarning, match="is not used: Not a directory"):
        assert settings.user_cache() is None


def test_readers_see_a_whole_entry_while_others_replace_it(user_cache, tmp_path):
    def rewrite(n):
        mine, own, copy = Store(user_cache.folder, 1 << 30), tmp_path / f"{n}", tmp_path / f"{n}c"
        own.write_bytes(bytes([n]) * 100_000)
        for _ in range(20):
            mine.keep("code", KEY, n, [own])
            writer = mine.fetch("code", KEY, int, [copy])
            assert copy.read_bytes() == bytes([writer]) * 100_000

    with ThreadPoolExecutor(4) as pool:
        [*pool.map(rewrite, range(4))]
    assert len([*user_cache.folder.iterdir()]) == 1


def test_the_size_is_read_as_people_write_it(user_cache, monkeypatch):
    for text, size in {"500M": 500 << 20, "1.5 GiB": 3 << 29, "2gb": 2 << 30, "0": 0}.items():
        monkeypatch.setenv("SEARCHPOLICY_CACHE_SIZE", text)
        assert settings.cache_limit() == size
    assert settings.user_cache() is None
    monkeypatch.setenv("SEARCHPOLICY_CACHE_SIZE", "-1")
    with pytest.raises(sp.UsageError, match="SEARCHPOLICY_CACHE_SIZE is a size such as"):
        settings.user_cache()


def test_keys_follow_the_source_even_in_a_checkout(tmp_path, monkeypatch):
    def digest(text, age):
        (tmp_path / "part.py").write_text(text)
        os.utime(tmp_path / "part.py", (time.time() - age,) * 2)
        return keys._source_digest.__wrapped__("measure")

    monkeypatch.setattr(keys.measure, "__path__", [str(tmp_path)])
    assert digest("a", 1e6) == digest("a", 2e6) != digest("b", 1e6)
    assert digest("a", 0) != digest("a", 0)  # This process may be running what was there before.


def test_the_commands_show_and_clear_it_and_touch_nothing_else(user_cache, blob, cli):
    user_cache.keep("code", KEY, True, [blob])
    user_cache.keep("tuning", KEY, [])
    (notes := user_cache.folder / "notes.txt").write_text("mine")
    shown = json.loads(cli("cache", "info", "--json")[1])
    assert (shown["entries"], shown["kinds"]["code"]) == (2, {"entries": 1, "bytes": 12288})
    assert str(user_cache.folder.parent) in cli("cache", "info")[1]
    assert "Removed 1 file" in cli("cache", "clear", "--keep-tuning")[1]
    assert [entry.kind for entry in user_cache.entries()] == ["tuning"]
    assert cli("cache", "clear")[0] == 0
    assert [*user_cache.folder.iterdir()] == [notes]
