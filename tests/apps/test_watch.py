"""The watch on weights sees every kind of write, with and without Linux's help."""

import mmap
import os

import numpy as np
import pytest

from searchpolicy.apps.torch_backend import watch
from searchpolicy.apps.torch_backend.watch import Watch, checksums


def span(array):
    return range(array.ctypes.data, array.ctypes.data + array.nbytes)


def random_bytes(count):
    return np.random.default_rng(count).integers(1, 255, count, np.uint8)


@pytest.fixture(params=["pages", "checksums"], autouse=True)
def way(request, monkeypatch):
    if request.param == "checksums":
        monkeypatch.setattr(watch, "tracker", _no_tracker)
    elif not watch.tracker():
        pytest.skip("this system does not track written pages")
    return request.param


def _no_tracker():
    return None


_no_tracker.cache_info, _no_tracker.cache_clear = watch.tracker.cache_info, lambda: None


def test_any_byte_shows_and_its_neighbours_do_not():
    blocks = [random_bytes(n + 2) for n in (1, 31, 33, 5000, 70_001, 2_000_003)]
    arrays = [block[1:-1] for block in blocks]
    watched = Watch([*map(span, arrays)])
    for number, (block, array) in enumerate(zip(blocks, arrays, strict=True)):
        block[[0, -1]] += 1
        assert not watched.changed()
        for at in (0, len(array) // 2, -1):
            array[at] ^= 1
            assert watched.changed() == watched.changed() == {number}
            array[at] ^= 1
            assert not watched.changed()


def test_moved_and_negated_values_show():
    data = np.random.default_rng(0).random((512, 64), np.float32)
    seen = [checksums([span(data)])[0]]
    for new in (data[::-1], data[:, ::-1], -data, np.roll(data, 8), np.roll(data, 2)):
        before, data[...] = data.copy(), new.copy()
        seen += checksums([span(data)])
        data[...] = before
    assert len({*seen}) == len(seen)


def test_untouched_pages_are_not_read(way, monkeypatch):
    data, summed, usual = random_bytes(4 << 20), [], watch._summed
    watched = Watch([span(data)])
    monkeypatch.setattr(watch, "_summed", lambda pieces: summed.append(1) or usual(pieces))
    assert not watched.changed() and bool(summed) == (way == "checksums")


def test_one_watch_does_not_hide_a_write_from_another():
    data = random_bytes(1 << 20)
    first, second = Watch([span(data)]), Watch([span(data[1000:])])
    assert not first.changed() and not second.changed()
    data[500_000] += 1
    assert first.changed() and not Watch([span(data)]).changed() and second.changed()


def test_writes_by_linux_show(tmp_path):
    (tmp_path / "zeros").write_bytes(bytes(100))
    memory = mmap.mmap(-1, 1 << 20, mmap.MAP_PRIVATE)
    data = np.frombuffer(memory, np.uint8)
    data[:] = 1
    watched = Watch([span(data)])
    with open(tmp_path / "zeros", "rb", buffering=0) as file:
        assert file.readinto(data[300_000:300_100]) == 100 and watched.changed()
    watched = Watch([span(data)])
    memory.madvise(mmap.MADV_DONTNEED, 1 << 19, 1 << 16)
    assert watched.changed()


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_mapped_files(tmp_path, mode):
    random_bytes(1 << 20).tofile(tmp_path / "weights")
    data = np.memmap(tmp_path / "weights", mode=mode)
    watched = Watch([span(data)])
    assert not watched.changed()
    (np.memmap(tmp_path / "weights") if mode == "r+" else data)[500_000] += 1
    assert watched.changed()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_watches_its_own_copy():
    data = random_bytes(1 << 20)
    watched = Watch([span(data)])
    if not (child := os.fork()):
        try:
            data[500_000] += 1
            os._exit(0 if watched.changed() else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0 and not watched.changed()
