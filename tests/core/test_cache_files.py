import os
from dataclasses import replace

from nnsched.devices import cache


def test_the_entries_used_longest_ago_go_and_other_files_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "COMPILATIONS", replace(cache.COMPILATIONS, most_bytes=3500))
    (notes := tmp_path / "notes.nncache").write_bytes(bytes(9000))
    entries = [cache.CacheEntry(tmp_path, lambda key=key: key) for key in range(4)]
    for age, entry in enumerate(entries[:3]):
        entry.store(bytes(1000))
        os.utime(entry._path, (age, age))
    assert entries[0].load()
    entries[3].store(bytes(1000))
    assert [bool(each.load()) for each in entries] == [True, False, True, True]
    assert notes.exists()


def test_the_last_two_entries_stay_however_large(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "COMPILATIONS", replace(cache.COMPILATIONS, most_bytes=500))
    entries = [cache.CacheEntry(tmp_path, lambda key=key: key) for key in range(3)]
    for age, entry in enumerate(entries):
        entry.store(bytes(1000))
        os.utime(entry._path, (age, age))
    assert [bool(each.load()) for each in entries] == [False, True, True]


def test_the_draft_of_a_killed_process_goes_once_it_is_old(tmp_path):
    old, new, other = (
        tmp_path / name for name in (f"{1:064}.{1:016}.tmp", f"{2:064}.{2:016}.tmp", "mine.tmp")
    )
    for each in old, new, other:
        each.write_bytes(bytes(9))
    for each in old, other:
        os.utime(each, (0, 0))
    cache.CacheEntry(tmp_path, lambda: 0).store(b"")
    assert set(tmp_path.glob("*.tmp")) == {new, other}
