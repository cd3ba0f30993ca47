from shardcheck.protocol.capabilities import why_devices_do_not_fit
from shardcheck.protocol.messages import BackendInfo


def test_each_rank_needs_a_device_unless_they_share():
    one = {"name": "cuda", "collectives": "nccl", "devices": 1}

    assert "needs 2 devices" in why_devices_do_not_fit(BackendInfo(**one), 2)
    assert why_devices_do_not_fit(BackendInfo(**one, shares_devices=True), 2) == ""


def test_a_backend_may_form_only_some_groups():
    gaudi = BackendInfo("hpu", devices=8, sizes=[1, 2, 4, 8])

    assert "only those of 1, 2, 4, 8" in why_devices_do_not_fit(gaudi, 3)
    assert why_devices_do_not_fit(gaudi, 4) == ""
