"""The builder of ZeRO++'s quantizer."""

from types import ModuleType

from ds_mps.accelerator.op_builder.builder import MPSOpBuilder


class QuantizerBuilder(MPSOpBuilder):
    NAME = "quantizer"

    def build(self) -> ModuleType:
        from ds_mps.accelerator import quantizer_op

        return quantizer_op
