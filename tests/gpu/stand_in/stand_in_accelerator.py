"""The stand-in as DeepSpeed's accelerator."""

import functools

import torch
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

import stand_in


def _tensor_type(dtype):
    return property(lambda self: functools.partial(torch.tensor, dtype=dtype, device=self.current_device_name()))


class StandIn(CPU_Accelerator):
    def __init__(self):
        super().__init__()
        self._name = stand_in.NAME

    def device_name(self, device_index=None):
        return stand_in.NAME if device_index is None else f"{stand_in.NAME}:{device_index}"

    def current_device(self):
        return stand_in.current_device()

    def current_device_name(self):
        return self.device_name(self.current_device())

    def set_device(self, device_index):
        stand_in.set_device(device_index)

    def device_count(self):
        return stand_in.device_count()

    def on_accelerator(self, tensor):
        return tensor.device.type == stand_in.NAME

    def is_fp16_supported(self):
        return True

    def get_op_builder(self, class_name):
        """It has no operators of its own, so DeepSpeed leaves collectives to torch."""
        return super().get_op_builder("NotImplementedBuilder")

    ByteTensor = _tensor_type(torch.uint8)
    FloatTensor = _tensor_type(torch.float32)
    IntTensor = _tensor_type(torch.int32)
    LongTensor = _tensor_type(torch.int64)
