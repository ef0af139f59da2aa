"""The ops that DeepSpeed names and a Mac does not have, each with what to use instead."""

from typing import NoReturn

from ds_mps.errors import ConfigError
from ds_mps.op_builder.builder import MPSOpBuilder

_TORCH_LAYERS = "Use torch.nn.TransformerEncoderLayer, or the model's own layers."
_NO_INJECTION = "Call init_inference with replace_with_kernel_inject=False, and turn off the hybrid engine."
_NO_FASTGEN = "Generate with the model's own generate(), in place of deepspeed.inference.v2."
_OUR_COLLECTIVES = "The default backend, gloo, carries every collective on mps."
_NO_REFLOW = 'Remove "reflow" from "zero_optimization" in the config. Offload works without it.'


# DeepSpeed recognises a missing op as an instance of the class of this name.
class NotImplementedBuilder(MPSOpBuilder):
    NAME = "deepspeed_not_implemented"
    ADVICE = "ds_mps does not know this op: turn off the feature that loads it. `ds_report` lists the ops."

    def is_compatible(self, verbose: bool = False) -> bool:
        return False

    def build(self) -> NoReturn:
        raise ConfigError(f"DeepSpeed's {self.name} op has no implementation for mps. {self.ADVICE}")


class TransformerBuilder(NotImplementedBuilder):
    NAME = "transformer"
    ADVICE = _TORCH_LAYERS


class StochasticTransformerBuilder(NotImplementedBuilder):
    NAME = "stochastic_transformer"
    ADVICE = _TORCH_LAYERS


class InferenceBuilder(NotImplementedBuilder):
    NAME = "transformer_inference"
    ADVICE = _NO_INJECTION


class SpatialInferenceBuilder(NotImplementedBuilder):
    NAME = "spatial_inference"
    ADVICE = _NO_INJECTION


class InferenceCoreBuilder(NotImplementedBuilder):
    NAME = "inference_core_ops"
    ADVICE = _NO_FASTGEN


class InferenceCutlassBuilder(NotImplementedBuilder):
    NAME = "cutlass_ops"
    ADVICE = _NO_FASTGEN


class RaggedOpsBuilder(NotImplementedBuilder):
    NAME = "ragged_device_ops"
    ADVICE = _NO_FASTGEN


class RaggedUtilsBuilder(NotImplementedBuilder):
    NAME = "ragged_ops"
    ADVICE = _NO_FASTGEN


class CCLCommBuilder(NotImplementedBuilder):
    NAME = "deepspeed_ccl_comm"
    ADVICE = _OUR_COLLECTIVES


class ShareMemCommBuilder(NotImplementedBuilder):
    NAME = "deepspeed_shm_comm"
    ADVICE = _OUR_COLLECTIVES


class CustomCollectiveBuilder(NotImplementedBuilder):
    NAME = "custom_collective"
    ADVICE = _OUR_COLLECTIVES


class ReflowCPUAdamBuilder(NotImplementedBuilder):
    NAME = "reflow_cpu_adam"
    ADVICE = _NO_REFLOW


class ReflowCPULionBuilder(NotImplementedBuilder):
    NAME = "reflow_cpu_lion"
    ADVICE = _NO_REFLOW


class DeepCompileBuilder(NotImplementedBuilder):
    NAME = "dc"
    ADVICE = 'Set "deepcompile": false in the config. engine.compile() works without it.'


class EvoformerAttnBuilder(NotImplementedBuilder):
    NAME = "evoformer_attn"
    ADVICE = "Use torch.nn.functional.scaled_dot_product_attention, with the biases summed as attn_mask."


class FPQuantizerBuilder(NotImplementedBuilder):
    NAME = "fp_quantizer"
    ADVICE = (
        'Keep the weights in bf16, or store frozen ones in 8 bits: "zero_quantized_nontrainable_weights".'
    )


class FusedGLUBuilder(NotImplementedBuilder):
    NAME = "fused_glu"
    ADVICE = "Use torch.nn.functional.silu(gate) * up."


class GDSBuilder(NotImplementedBuilder):
    NAME = "gds"
    ADVICE = 'Set "use_gds": false under "aio" in the config. SSD offload works without it.'


class PinMemoryBuilder(NotImplementedBuilder):
    NAME = "pin_memory"
    ADVICE = "Unset DS_PIN_MEMORY_BACKEND. The CPU and the GPU share memory, so pinning gains nothing."


class RandomLTDBuilder(NotImplementedBuilder):
    NAME = "random_ltd"
    ADVICE = 'Turn off "random_ltd" under "data_efficiency" in the config.'
