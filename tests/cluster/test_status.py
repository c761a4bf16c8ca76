from dataclasses import replace

import msgspec

from baton.messages import GpuUse, Load
from router.api.openapi.shapes import GpuStatus
from router.service import _describe
from tests.support.views import view


def test_gpu_use_is_an_object_in_the_status_though_an_array_on_the_link():
    def shown(load):
        entry = _describe(replace(view("d"), load=load))
        return msgspec.to_builtins(entry["gpu"])

    assert shown(Load()) is None
    assert msgspec.convert(shown(Load(gpu=GpuUse(0.5, 1, 2))), GpuStatus) == GpuStatus(0.5, 1, 2)
