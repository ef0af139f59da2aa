"""The public home of the base class of op builders."""

from ds_mps.accelerator.op_builder.builder import MPSOpBuilder

__all__ = ["MPSOpBuilder"]
