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
