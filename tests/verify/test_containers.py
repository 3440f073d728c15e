"""The memory that is left under the limits of Linux's control groups."""

import pytest

from gguf2ir.system import resources

MB = 2**20


@pytest.mark.parametrize(
    ("own", "limited", "limit", "counter"),
    [
        ("0::/", ".", "memory.max", "anon"),
        ("0::/user.slice/run.scope", "user.slice", "memory.max", "anon"),
        ("5:cpu:/\n4:memory:/docker/1a2b", "memory", "memory.limit_in_bytes", "total_rss"),
        ("4:memory:/jobs/7", "memory/jobs/7", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_limit_counts_at_any_level(tmp_path, monkeypatch, own, limited, limit, counter):
    monkeypatch.setattr(resources, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(resources, "_GROUPS", tmp_path)
    (tmp_path / "own").write_text(own)
    (group := tmp_path / limited).mkdir(parents=True, exist_ok=True)
    (group / "memory.stat").write_text(f"file {50 * MB}\n{counter} {30 * MB}\n")
    (group / limit).write_text(f"{100 * MB}\n")
    assert (resources.free_memory(), resources.total_memory()) == (70 * MB, 100 * MB)
    (group / limit).write_text("max\n")
    assert resources.total_memory() > 100 * MB
