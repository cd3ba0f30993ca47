import sys

from shardcheck.compat.imports import register_post_import_hook


def test_a_hook_on_a_half_imported_module_waits_for_the_rest(tmp_path, monkeypatch):
    source = "import early\nearly.register()\nlate = 1"
    (tmp_path / "half_imported.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    seen, early = [], type(sys)("early")
    early.register = lambda: [
        register_post_import_hook(lambda module: seen.append(module.late), "half_imported")
        for _ in range(2)
    ]
    monkeypatch.setitem(sys.modules, "early", early)

    module = __import__("half_imported")

    assert seen == [1, 1] and type(module.__spec__) is type(sys.__spec__)
