"""The ops that DeepSpeed names and a Mac does not have, each with what to use instead."""

from typing import ClassVar, NoReturn

from ds_mps.errors import ConfigError
from ds_mps.op_builder.builder import MPSOpBuilder


class _Unavailable(MPSOpBuilder):
    ADVICE: ClassVar[str]

    def is_compatible(self, verbose: bool = False) -> bool:
        return False

    def build(self) -> NoReturn:
        raise ConfigError(f"DeepSpeed's {self.name} op has no implementation for mps. {self.ADVICE}")


class NotImplementedBuilder(_Unavailable):
    NAME = "deepspeed_not_implemented"
    ADVICE = "ds_mps does not know this op: turn off the feature that loads it. `ds_report` lists the ops."
