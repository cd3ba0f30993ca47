import json
import os

from shardcheck.resume.checkpoint_files import is_whole_save


def test_a_shard_is_not_whole_by_the_last_saves_metadata(tmp_path):
    shard, metadata = tmp_path / "__0_0.distcp", tmp_path / ".metadata"
    for seconds, path in enumerate((metadata, shard)):
        path.write_bytes(b"PK")
        os.utime(path, (seconds, seconds))
    assert not is_whole_save(shard)

    metadata.touch()

    assert is_whole_save(shard)


def test_a_safetensors_header_may_start_as_a_zip_does(tmp_path):
    length = int.from_bytes(b"PK", "little")
    header = json.dumps({"w": {"data_offsets": [0, 4]}}).encode().ljust(length)
    (file := tmp_path / "model.safetensors").write_bytes(length.to_bytes(8, "little") + header)
    assert not is_whole_save(file)

    file.write_bytes(file.read_bytes() + bytes(4))

    assert is_whole_save(file)
