import os
import sys

import pytest

from tokenmill.parallel.distributed import keep_to_loopback


@pytest.mark.parametrize(("platform", "interface"), [("linux", "lo"), ("darwin", "lo0")])
def test_workers_meet_on_the_system_s_loopback_interface_unless_told_otherwise(monkeypatch, platform, interface):
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr(os, "environ", variables := {"NCCL_SOCKET_IFNAME": "chosen"})
    keep_to_loopback()
    monkeypatch.undo()
    assert variables == {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": "chosen"}
